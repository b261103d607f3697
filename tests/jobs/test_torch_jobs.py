"""Whole PyTorch jobs: starting, ending and failing, the example, and PyTorch's own suite."""

import os
import re
import sys
from importlib.util import find_spec

import pytest

from tests.harness.jobs import run

START = """
import sys, torch, torch.distributed as dist
import mpicoll.torch
def start(**options):
    dist.init_process_group("mpicoll", init_method="mpicoll://", **options)
def total(group=None):
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
    return x.item()
"""
QUIET = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(autouse=True)
def _needs_torch():
    if find_spec("torch") is None:
        pytest.importorskip("torch")


@pytest.fixture
def succeed(run_ranks):
    def succeed(size, *arguments, env=None, timeout=120):
        job = run_ranks(size, *arguments, env=QUIET | (env or {}), timeout=timeout)
        assert job.returncode == 0, job.stdout + job.stderr[-5000:]
        return job

    return succeed


@pytest.mark.parametrize("method", ["ddp", "fsdp2"])
def test_the_example_matches_one_process(succeed, method):
    output = succeed(2, "examples/torch_training.py", method).stdout
    first, last, difference = re.search(r"loss (.*) -> (.*)\n.*weights: (.*)", output).groups()
    assert float(last) < float(first) / 10
    assert float(difference) < 1e-12


def test_starting_needs_no_port_and_can_be_repeated(succeed, tmp_path):
    program = f"""{START}
import os, psutil
def listening():
    return {{c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}}
assert "mpi4py.MPI" not in sys.modules
world = mpicoll.init()
before = listening()
try:
    start(rank=0, world_size=5)
except mpicoll.UnavailableError as error:
    assert "mpiexec -n N" in str(error)
assert not dist.is_initialized()
for _ in range(2):
    start()
    assert total() == total(dist.new_group()) == 3
    assert listening() == before
    store = dist.group.WORLD.get_group_store()
    dist.destroy_process_group()
    world.barrier()
    assert store.add(f"late {{world.rank}}", 1) == 1
assert [os.environ[name] for name in ("RANK", "LOCAL_RANK")] == [str(world.rank)] * 2
assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "2"
assert os.environ["ROLE_NAME"] == "the user's"
dist.init_process_group("mpicoll")  # By env://.
assert total() == 3
dist.destroy_process_group()
dist.init_process_group("mpicoll", "file://{tmp_path}/store", rank=world.rank, world_size=2)
assert total() == 3
dist.destroy_process_group()
start()
assert sum(torch.utils.data.DataLoader(range(4), num_workers=1)) == 6  # A fork.
dist.all_reduce(torch.ones(3), async_op=True)  # Left to the exit.
"""
    env = {"TORCH_DIST_INIT_BARRIER": 1, "ROLE_NAME": "the user's"}
    assert "mpicoll" not in succeed(2, "-c", program, env=env).stderr


def test_a_timeout_names_the_rank_and_its_traceback_is_shown(run_ranks):
    program = f"""{START}
import datetime, time
start()
group = dist.new_group()
time.sleep(100 * dist.get_rank())
try:
    dist.monitored_barrier(group, datetime.timedelta(seconds=0.2))
except mpicoll.CollectiveTimeoutError as error:
    print(error, flush=True)
dist.barrier(timeout=datetime.timedelta(seconds=0.2))
"""
    job = run_ranks(2, "-c", program, env=QUIET)
    assert job.returncode != 0
    assert "waiting for rank 1" in job.stdout
    assert "Traceback" in job.stderr
    assert re.search("CollectiveTimeoutError.*waiting for rank 1", job.stderr)


@pytest.mark.slow
def test_ddp_without_threads(succeed):
    program = """
import mpi4py, runpy
mpi4py.rc.thread_level = "funneled"
runpy.run_path("examples/torch_training.py", run_name="__main__")
"""
    assert "difference" in succeed(2, "-c", program).stdout


@pytest.mark.slow
def test_the_program_may_finalise_mpi_itself(succeed):
    program = f"from mpi4py import MPI\n{START}\nstart(); print(total()); MPI.Finalize()"
    assert succeed(2, "-c", program).stdout.count("3") == 2


@pytest.mark.slow
def test_a_gloo_job_can_use_the_rendezvous_and_an_mpicoll_group(succeed):
    program = f"""{START}
dist.init_process_group("gloo", init_method="mpicoll://")
assert total() == total(dist.new_group(backend="mpicoll")) == 3
dist.destroy_process_group()
"""
    succeed(2, "-c", program)


def test_a_launch_without_an_mpi_world_gets_the_remedy():
    job = run(
        [sys.executable, "-c", f"{START}\nstart()"], env=os.environ | {"RANK": 1, "WORLD_SIZE": 2}
    )
    assert job.returncode == 1
    assert re.search("UnavailableError.*torchrun.*mpiexec", job.stderr)


@pytest.mark.slow
def test_pytorchs_own_suite(succeed):
    pytest.importorskip("expecttest")
    output = succeed(4, "-m", "tests.pytorch_suite", timeout=600).stdout
    passed, failed = re.search(r"(\d+) passed, (\d+) failed", output).groups()
    assert int(failed) == 0
    assert int(passed) >= 119
