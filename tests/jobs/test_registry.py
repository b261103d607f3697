"""What a job hears when `auto` cannot have the fastest backend."""

import pytest

PROGRAM = """
import sys
import mpicoll
from mpi4py import MPI
from mpicoll.kernels import registry

def refuse():
    if MPI.COMM_WORLD.rank == 1:
        raise mpicoll.UnavailableError("the pipes\\nare frozen")

for name in ("shm", "twolevel"):
    registry.load(name).probe = refuse
world = mpicoll.init(backend=sys.argv[1])
for ring in (world, world.dup(), world.split(0, -world.rank), world.split(world.rank)):
    assert ring.allreduce(1) == ring.size
assert world.backend == "reference"
"""


@pytest.mark.parametrize(
    ("fastest", "hosts"), [("shm", None), pytest.param("twolevel", [1, 1], marks=pytest.mark.slow)]
)
def test_a_job_is_told_once_why_it_runs_on_the_reference(run_ranks, fastest, hosts):
    job = run_ranks(2, "-c", PROGRAM, "auto", hosts=hosts)
    assert job.returncode == 0, job.stderr
    (line,) = job.stderr.splitlines()
    assert line.startswith(
        f"mpicoll: using the slower backend 'reference', because backend {fastest!r} cannot start: "
        "the pipes are frozen (rank 1 on "
    )


def test_a_job_that_asks_for_the_reference_is_told_nothing(run_ranks):
    job = run_ranks(2, "-c", PROGRAM, "reference")
    assert (job.returncode, job.stderr) == (0, "")
