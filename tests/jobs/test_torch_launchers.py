"""Jobs that torchrun and torch.multiprocessing start. The workers are in torch_workers.py."""

import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from mpicoll.runtime import launch
from tests.harness.jobs import ROOT, run

WORKERS = ROOT / "tests" / "jobs" / "torch_workers.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
SETTINGS = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ROOT}
ONE_HOST = {"total": 11, "places": [[0, 0, 2], [1, 1, 2]], "backend": "shm"}
TWO_HOSTS = {"total": 11, "places": [[0, 0, 1], [1, 0, 1]], "backend": "twolevel"}


def require(*packages):
    if launch.library_name().startswith("Open MPI"):
        pytest.skip("Open MPI starts only under its own launcher")
    for package in packages:
        if find_spec(package) is None:
            pytest.importorskip(package)


def outcomes(*command):
    """What each case reported, and the job's stderr."""
    require("torch")
    job = run(command, env=os.environ | SETTINGS | {"PYTHONUNBUFFERED": None}, timeout=240)
    assert job.returncode == 0, job.stdout + job.stderr[-5000:]
    lines = [json.loads(line) for line in job.stdout.splitlines()]
    found = {}
    for line in lines:
        found.setdefault(line.pop("case"), {}).update(line)
    return found, job.stderr


def test_each_way_to_start_gives_one_world(tmp_path):
    cases = ["tcp", "file", "env", "readme", "init_first", "beside_gloo"]
    found, stderr = outcomes(sys.executable, WORKERS, "fork", tmp_path, *cases, "hosts")
    places = [[0, 0, 2], [1, 0, 1], [2, 1, 2]]
    assert found.pop("hosts") == {"total": 111, "places": places, "backend": "twolevel"}
    assert found == dict.fromkeys(cases, ONE_HOST)
    assert "mpicoll" not in stderr


def test_failures_end_the_job_and_name_their_cause(tmp_path):
    causes = {
        "raises": "ZeroDivisionError: the first cause",
        "aborts": "process 1 terminated with exit code 7",
        "uninformed": "spawn does not tell a process about the others",
        "uninformed_init": "spawn does not tell a process about the others",
        "mpi4py_first": "Import mpi4py.MPI only after init_process_group",
    }
    found, stderr = outcomes(
        sys.executable, WORKERS, "fork", tmp_path, *causes, "killed", "same_rank"
    )
    for case, cause in causes.items():
        assert cause in found[case]["error"]
    too_many = "init: a process too many has rank=1, with world_size=3"
    assert found["same_rank"] == dict.fromkeys("012", too_many)
    assert found["killed"] == {"statuses": [1, -signal.SIGKILL, 1]}
    assert re.search(r"rank 0 on \S+ exits, because rank 1 on \S+ died", stderr)
    assert "buffered 0" in found


def test_open_mpi_gives_the_remedy():
    if not launch.library_name().startswith("Open MPI"):
        pytest.skip("needs Open MPI")
    given = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    given["TORCHELASTIC_RUN_ID"] = "none"
    job = run([sys.executable, "-c", "import mpicoll; mpicoll.init()"], env=os.environ | given)
    assert job.returncode == 1
    assert re.search("UnavailableError: Open MPI.*mpicoll run.*pip install mpich", job.stderr)


@pytest.mark.slow
def test_a_rank_that_handles_sigterm_may_finish_saving(tmp_path):
    found, _ = outcomes(sys.executable, WORKERS, "fork", tmp_path, "saves")
    assert found == {"saved": {}, "saves": {"statuses": [0, -signal.SIGTERM]}}


@pytest.mark.slow
def test_spawn(tmp_path):
    found, _ = outcomes(sys.executable, WORKERS, "spawn", tmp_path, "tcp", "raises")
    assert found["tcp"] == ONE_HOST
    assert "ZeroDivisionError: the first cause" in found["raises"]["error"]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_torchrun_restarts_a_job_that_failed(tmp_path, hosts):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    options = [f"--nnodes={hosts}", f"--nproc-per-node={2 // hosts}", "--max-restarts=1"]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    command = [*TORCHRUN, *options, *meeting, WORKERS, "torchrun", tmp_path]
    with ThreadPoolExecutor() as pool:
        agents = list(pool.map(lambda _: outcomes(*command), range(hosts)))
    found = {case: facts for each, _ in agents for case, facts in each.items()}
    assert found == dict.fromkeys(["first", "second"], ONE_HOST if hosts == 1 else TWO_HOSTS)
    assert any("ZeroDivisionError: the first cause" in stderr for _, stderr in agents)


@pytest.mark.slow
def test_libraries_on_top_of_pytorch_match_gloo(tmp_path):
    require("lightning", "accelerate", "transformers")
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"]
    command = [*TORCHRUN, *meeting, WORKERS.with_name("torch_libraries.py"), tmp_path]
    job = run(command, env=os.environ | SETTINGS | {"HF_HUB_OFFLINE": 1}, timeout=600)
    assert job.returncode == 0, job.stderr[-5000:]
    assert job.stdout.count("as on Gloo:") == 2
