"""examples/data_parallel.py learns, and ends with the same bits on both host backends."""

import re

import pytest


def train(run_ranks, ranks, backend):
    job = run_ranks(ranks, "examples/data_parallel.py", env={"MPICOLL_BACKEND": backend})
    assert job.returncode == 0, job.stderr
    used, digest = re.search(r" on (\w+); weights: (\w+)$", job.stdout).groups()
    return used, digest, [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_shm_is_the_default_and_gives_the_references_bits(run_ranks, ranks):
    used, digest, losses = train(run_ranks, ranks, None)
    assert used == "shm"
    assert losses[-1] < losses[0] / 4
    assert train(run_ranks, ranks, "reference") == ("reference", digest, losses)


@pytest.mark.slow
def test_uneven_shares_train_as_one_process_does(run_ranks):
    assert train(run_ranks, 3, None)[2] == pytest.approx(train(run_ranks, 1, None)[2], rel=0.02)
