"""Spin searches every interleaving of the meetings and slots in tests/models/meetings.pml."""

import re
import shutil

import pytest

from tests.harness.jobs import ROOT, run

pytestmark = pytest.mark.skipif(not all(map(shutil.which, ("spin", "gcc"))), reason="needs Spin")
DIRECT, TREE = ("N=3",), ("N=4", "RADIX=2")


def search(folder, *definitions):
    model = shutil.copy(ROOT / "tests/models/meetings.pml", folder)
    generate = ["spin", *(f"-D{each}" for each in definitions), "-a", model]
    for command in (generate, ["gcc", "-w", "-DSAFETY", "-o", "pan", "pan.c"], ["./pan", "-w22"]):
        job = run(command, cwd=folder, timeout=300)
        assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.mark.parametrize("form", [DIRECT, TREE], ids=" ".join)
def test_no_rank_hangs_or_reads_the_wrong_data(tmp_path, form):
    found = search(tmp_path, *form)
    assert "errors: 0" in found and "not completed" not in found and "too small" not in found, found
    assert int(re.search(r"(\d+) states, stored", found)[1]) > 10_000


@pytest.mark.parametrize(
    ("form", "bug"),
    [(DIRECT, "ONE_HEADER"), (DIRECT, "SLOT_REUSED_EARLY"), (TREE, "SUBTREE_UNHEARD")],
)
def test_a_planted_bug_is_found(tmp_path, form, bug):
    found = search(tmp_path, *form, f"BUG_{bug}")
    assert re.search(r"pan:1: (assertion violated|invalid end state)", found), found
