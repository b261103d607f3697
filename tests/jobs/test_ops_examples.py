"""The operator examples, each of which fails unless it equals its one-process result."""

import pytest


@pytest.mark.parametrize(
    "ranks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4))]
)
@pytest.mark.parametrize("example", ["tensor_parallel", "pipeline", "expert_routing"])
def test_example_equals_one_process(run_ranks, example, ranks):
    job = run_ranks(ranks, f"examples/{example}.py")
    assert job.returncode == 0, job.stderr
    assert job.stdout.strip().endswith("as in one process")


@pytest.mark.slow
def test_the_benchmark_runs(run_ranks):
    job = run_ranks(2, "benchmarks/operators.py", "--quick", timeout=120)
    assert job.returncode == 0, job.stderr
    assert "c_allreduce_sum" in job.stdout and "global_gather" in job.stdout
