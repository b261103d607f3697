"""The whole programs under examples/, in both of their versions."""

import json
import re

import pytest

from tests.harness.jobs import ROOT

FOLDER = ROOT / "examples" / "programs"
PROGRAMS = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "common")

# All in one job. Each check must also refuse a result that has one wrong value.
SCRIPT = """
import importlib, json, sys
import mpicoll
from mpi4py import MPI
from common import Stopwatch

def spoil(result):
    if isinstance(result, dict):
        result[0] = (0, 0)
    elif isinstance(result, list):
        spoil(result[-1][-1] if isinstance(result[-1], tuple) else result[-1])
    else:
        result.flat[-1] += 1

comm, refused = mpicoll.init(), []
for program in map(importlib.import_module, sys.argv[1:]):
    size = program.SIZES["small"]
    size |= {name: 5 for name in ("steps", "batches") if name in size}
    size |= {"tasks": 30} if "tasks" in size else {"screening": 1} if "screening" in size else {}
    given = program.prepare(comm.rank, comm.size, **size)
    for version, on in (program.with_mpicoll, comm), (program.with_mpi4py, MPI.COMM_WORLD):
        if results := comm.gather_object(version(on, given, Stopwatch())):
            program.check(results, **size)
            spoil(results[0])
            try:
                program.check(results, **size)
            except AssertionError:
                refused.append(program.__name__)
if comm.rank == 0:
    print(json.dumps(refused))
"""


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 5))])
def test_both_versions_are_right_and_the_checks_can_fail(run_ranks, ranks):
    job = run_ranks(ranks, "-c", SCRIPT, *PROGRAMS, cwd=FOLDER, timeout=180)
    assert job.returncode == 0, job.stderr
    assert len(PROGRAMS) == 6
    assert json.loads(job.stdout) == sorted(PROGRAMS * 2)


@pytest.mark.parametrize(
    "words",
    [
        ["{}"],
        pytest.param(["{}", "large", "--mpi4py"], marks=pytest.mark.slow),
        pytest.param(["-m", "mpicoll", "run", "{}", "--mpi4py"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_program_runs_from_the_command_line(run_ranks, words):
    job = run_ranks(2, *(word.format(FOLDER / "sample_sort.py") for word in words))
    assert job.stdout.startswith("right on 2 rank(s)"), job.stderr


def test_the_solution_has_the_same_bytes_on_any_number_of_ranks(run_ranks):
    digests = {"exact_dot": set(), "allreduce": set()}
    for ranks in 1, 2, 3, 7:
        job = run_ranks(ranks, "examples/reproducible_solver.py", timeout=180)
        assert job.returncode == 0, job.stderr
        lines = re.findall(r"(\w+): residual (\S+), solution (\w+)", job.stdout)
        assert [name for name, _, _ in lines] == list(digests)
        for name, residual, digest in lines:
            assert float(residual) < 1e-8
            digests[name].add(digest)
    assert len(digests["exact_dot"]) == 1
    assert len(digests["allreduce"]) > 1
