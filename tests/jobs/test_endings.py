"""A program forks and ends as it would with mpi4py alone, whichever of the two started MPI."""

import pytest

from tests.harness.jobs import run_ranks

slow = pytest.mark.slow

STARTS = {
    "mpicoll first": "import mpicoll\ncomm = mpicoll.init()\nfrom mpi4py import MPI",
    "mpi4py first": "from mpi4py import MPI\nimport mpicoll\ncomm = mpicoll.init()",
    "mpi4py unstarted": (
        "import mpi4py\nmpi4py.rc(initialize=False)\nfrom mpi4py import MPI\n"
        "import mpicoll\ncomm = mpicoll.init()"
    ),
}
in_any_order = pytest.mark.parametrize("start", STARTS)

LATE_USERS = """
import atexit, os

def stop_the_worker():
    if MPI.COMM_WORLD.rank == 0:
        MPI.COMM_WORLD.send("stop", 1)

atexit.register(stop_the_worker)
{start}

class Solver:
    def __init__(self):
        self.comm, self.write = MPI.COMM_WORLD.Dup(), os.write

    def __del__(self):
        self.comm.Barrier()
        self.comm.Free()
        self.write(1, b"freed\\n")

solver = Solver()
assert comm.allreduce(1) == 2
if comm.rank == 1:
    assert MPI.COMM_WORLD.recv(source=0) == "stop"
"""

EXITS = """
import sys
{start}
log = open(sys.argv[1] + str(comm.rank), "w")
if comm.rank == 1:
    comm.recv(0, async_op=True)
    comm.barrier(async_op=True)
    log.write("unflushed")
    sys.exit(3)
MPI.COMM_WORLD.Barrier()
"""

FORKS = """
import os, sys
{start}
log = open(sys.argv[1] + str(comm.rank), "w")
if (child := os.fork()) == 0:
    log.write("unflushed")
    raise SystemExit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert comm.allreduce(1) == MPI.COMM_WORLD.allreduce(1) == 2
"""

FORKED_ARRAYS = """
import os, numpy as np, mpicoll
comm = mpicoll.init(backend="shm")
values = np.arange(100_000.0) + comm.rank
array = comm.empty(values.shape, values.dtype)
assert not array.flags.owndata
array[:], view = values, array[5:]
del array
written, tell = os.pipe()

def in_child(check):
    if (child := os.fork()) == 0:
        os._exit(0 if check() else 1)
    return lambda: os.waitpid(child, 0)[1] == 0

def child():
    os.read(written, 1)
    kept = np.array_equal(view, values[5:])
    view[:] = -1
    return kept and in_child(lambda: (view == -1).all())()

went_well = in_child(child)
view += 10
os.write(tell, b"x")
assert went_well() and np.array_equal(view, values[5:] + 10)
assert np.array_equal(comm.allreduce(view, out=view), 2 * (values[5:] - comm.rank) + 21)
"""

BUFFERED = """
import ctypes, os, sys, time, mpicoll
comm = mpicoll.init()
comm.barrier()
if comm.rank == 1:
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    time.sleep(1)  # For rank 0 to begin its wait.
    raise LookupError
print("from Python", end="")
ctypes.CDLL(None).printf(b"from C")
os.mkdir(sys.argv[1])
{wait}
"""

FAILS = """
import atexit, sys, time
atexit.register(print, "earlier handler")
import mpicoll
comm = mpicoll.init()

class Stuck:
    def __del__(self, sleep=time.sleep):
        sleep(600)

if comm.rank == 1:
    log = open(sys.argv[1], "w")
    log.write("unflushed")
    {failure}
else:
    time.sleep(600)
"""
FAILURES = {
    "raises": "raise LookupError",
    "breaks a ring": (
        "comm.timeout = 0.1\n    try: comm.barrier()\n    except mpicoll.MpicollError: pass"
    ),
    "is stuck in a finalizer": "log.close(); stuck = Stuck(); raise LookupError",
}

PRINTED_BY_AN_EXTENSION = """
import sys, _thread, queue, mpicoll
comm = mpicoll.init()
done = queue.Queue()

def callback():
    try:
        raise LookupError
    except LookupError as error:
        sys.last_value, sys.last_traceback = error, error.__traceback__  # As PyErr_Print does.
        done.put(error.__traceback__.tb_frame.f_back)

_thread.start_new_thread(callback, ())
assert done.get() is None
"""

FAR_APART = """
import time, mpicoll
comm = mpicoll.init(backend="reference")
rings = [comm.dup() for _ in range(300)]
if comm.rank == 1:
    comm.send(5, 0)
else:
    time.sleep(2)
    assert comm.recv(1) == 5
"""


def succeeds(job):
    assert (job.returncode, job.stderr) == (0, ""), job.stdout
    return job.stdout


@in_any_order
def test_exit_handlers_and_finalizers_can_still_use_mpi(start):
    assert succeeds(run_ranks(2, "-c", LATE_USERS.format(start=STARTS[start]))) == "freed\n" * 2


@in_any_order
def test_under_python_m_mpi4py_an_exit_status_ends_the_job(start, tmp_path):
    job = run_ranks(2, "-m", "mpi4py", "-c", EXITS.format(start=STARTS[start]), tmp_path / "log")
    assert job.returncode == 3, job.stderr
    assert (tmp_path / "log1").read_text() == "unflushed"


@in_any_order
def test_a_forked_child_ends_in_the_usual_way_and_leaves_mpi_alone(start, tmp_path):
    succeeds(
        run_ranks(
            2,
            "-Wignore::DeprecationWarning",
            "-c",
            FORKS.format(start=STARTS[start]),
            tmp_path / "log",
        )
    )
    assert [log.read_text() for log in tmp_path.iterdir()] == ["unflushed"] * 2


def test_a_forked_child_has_its_own_copy_of_a_shared_array():
    succeeds(run_ranks(2, "-Wignore::DeprecationWarning", "-c", FORKED_ARRAYS))


@pytest.mark.parametrize(
    "wait",
    [
        "comm.barrier()",
        "",
        pytest.param("comm.recv(1)", marks=slow),
        pytest.param("comm.barrier(async_op=True).wait()", marks=slow),
    ],
)
def test_a_waiting_ranks_output_survives(wait, tmp_path):
    script, printed = BUFFERED.format(wait=wait), tmp_path / "printed"
    job = run_ranks(2, "-c", script, printed, env={"PYTHONUNBUFFERED": None})
    assert job.returncode != 0 and "from Python" in job.stdout and "from C" in job.stdout


@pytest.mark.parametrize(
    "failure", ["raises", *(pytest.param(each, marks=slow) for each in list(FAILURES)[1:])]
)
def test_a_failing_rank_runs_its_exit_handlers_and_closes_its_files(failure, tmp_path):
    job = run_ranks(2, "-c", FAILS.format(failure=FAILURES[failure]), tmp_path / "log")
    assert job.returncode != 0 and "rank 1 on" in job.stderr and "earlier handler" in job.stdout
    assert (tmp_path / "log").read_text() == "unflushed"


def test_an_exception_that_an_extension_printed_is_not_taken_for_the_end():
    succeeds(run_ranks(2, "-c", PRINTED_BY_AN_EXTENSION))


@pytest.mark.parametrize(("code", "status"), [(256, 1), pytest.param(2**40 + 3, 3, marks=slow)])
def test_abort_fails_with_any_code_but_0(code, status):
    script = f"import mpicoll; c = mpicoll.init(); c.abort({code}) if c.rank else c.barrier()"
    assert run_ranks(2, "-c", script).returncode == status


@slow
@pytest.mark.parametrize("hosts", [None, [1, 1]])
def test_farewells_to_a_rank_that_is_in_mpi_finalize_do_no_harm(hosts):
    assert succeeds(run_ranks(2, "-c", FAR_APART, hosts=hosts)) == ""
