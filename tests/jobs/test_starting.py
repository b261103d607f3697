"""mpicoll starts on `shm` whatever the process has done before, and wherever it is started."""

import os
import re
import sys

import pytest

from mpicoll.runtime import launch
from tests.harness.jobs import ROOT, run, run_ranks

slow = pytest.mark.slow
README_SCRIPT = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]

BEFORE = {
    "nothing": "",
    "mpi4py": "from mpi4py import MPI",
    # Small holes remain above each map, so that what is mapped next lands on both sides of it.
    "8 GB maps": """
import mmap, numpy
holes, maps = [], []
for pages in (1, 3, 8):
    holes.append(mmap.mmap(-1, pages * mmap.PAGESIZE))
    maps.append(mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, 0))
array = numpy.empty(3 << 30, numpy.uint8)
del holes
""",
    "no os.memfd_create": "import os; vars(os).pop('memfd_create', None)",
    "no private hooks": """
import threading, concurrent.futures.thread
del threading._register_atexit
from mpicoll.runtime import forks
forks._exit_functions = lambda: range(0)
""",
}

BY_HAND = """
import mpicoll
{first}
import mpi4py
mpi4py.rc(initialize=False)
from mpi4py import MPI
comm = mpicoll.init()
assert MPI.Init_thread(MPI.THREAD_FUNNELED) >= MPI.THREAD_FUNNELED
assert comm.allreduce(1) == MPI.COMM_WORLD.allreduce(1) == 2
MPI.Finalize()
assert MPI.Is_finalized()
"""

SLURM_TERMINAL = {
    "SLURM_JOB_ID": "77",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "0",
    "SLURM_PTY_PORT": "40123",
    "SLURM_PTY_WIN_COL": "80",
}
SIZE = "import mpicoll; print(mpicoll.init().size)"

CHILD = """
import subprocess, sys, mpicoll
if mpicoll.init().rank == 0:
    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))
"""

ALONE = """
import mpicoll
from mpicoll.runtime import job
try:
    mpicoll.init()
except mpicoll.MpicollError as error:
    assert job.is_refusal(error)
    job.go_alone()
    print("alone", mpicoll.init().size)
"""


def succeeds(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


@pytest.mark.parametrize("before", BEFORE)
def test_the_readmes_script_runs_on_shm_after(before):
    ending = "assert comm.backend == 'shm' and (mean == 1.5).all() and rows.shape == (3, 3)"
    job = run_ranks(2, "-c", "\n".join([BEFORE[before], README_SCRIPT, ending]), timeout=180)
    assert succeeds(job).count("1.5") == 2 and not job.stderr


@pytest.mark.parametrize("first", ["mpicoll.init()", ""])
def test_the_program_may_start_mpi_by_hand_after_init(first):
    succeeds(run_ranks(2, "-c", BY_HAND.format(first=first)))


def test_the_shell_of_srun_pty_is_a_world_of_one_but_its_other_tasks_are_refused():
    shell = os.environ | SLURM_TERMINAL
    assert succeeds(run([sys.executable, "-c", SIZE], env=shell)) == "1\n"
    job = run([sys.executable, "-c", SIZE], env=shell | {"SLURM_PROCID": "1"})
    assert job.returncode == 1 and "SLURM_STEP_NUM_TASKS=8" in job.stderr


def test_the_shell_of_srun_pty_may_start_ranks(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "0")
    assert "srun" in launch.started_by()
    monkeypatch.setenv("SLURM_PTY_PORT", "40123")
    assert launch.started_by() is None


def test_a_child_of_a_lone_process_may_start_ranks():
    job = run([sys.executable, "-c", CHILD, "-m", "mpicoll", "info", "-n", "2"], timeout=120)
    assert "ranks 0-1" in succeeds(job)


@slow
def test_a_refused_process_can_go_on_alone():
    assert succeeds(run_ranks(2, "-c", CHILD, "-c", ALONE)) == "alone 1\n"
    wrong = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    assert succeeds(run([sys.executable, "-c", ALONE], env=wrong)) == "alone 1\n"
