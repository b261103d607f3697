"""Wrong launchers, unfriendly hosts, MPI's thread levels, and long runs."""

import json
import os
import re
import shlex
import sys
from itertools import pairwise

import pytest

from mpicoll.runtime import launch
from tests.conftest import HOST_BACKENDS
from tests.harness.jobs import ROOT, run, run_ranks

slow = pytest.mark.slow
SURROUNDINGS = ("-m", "tests.jobs.faults.surroundings")

LAUNCHERS = """
import os, mpicoll
from unittest.mock import patch
from mpi4py import MPI
for variables in {variables}:
    with patch.dict(os.environ, variables):
        try:
            with mpicoll.init() as comm:
                print("alone", comm.size, comm.allreduce(5))
        except mpicoll.UnavailableError as error:
            with mpicoll.init(MPI.COMM_SELF) as comm:
                print(error, comm.allreduce(5))
"""


def succeeds(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout.splitlines()


def with_small_dev_shm(ranks, *arguments):
    """Run a job with 64 MiB of /dev/shm to itself, and then list what is left there."""
    apart = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64M tmpfs /dev/shm"
    if run([*apart, mount]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    mpiexec = launch.find_mpiexec()
    job = shlex.join([mpiexec, "-n", str(ranks), sys.executable, *arguments])
    script = f'{mount} && {job}; status=$?; echo "left:" $(ls /dev/shm); exit $status'
    return run([*apart, script], env=launch.launch_environment(mpiexec), cwd=ROOT, timeout=120)


def test_a_wrong_launcher_is_refused_but_not_a_lone_process_in_an_allocation():
    wrong = [
        {"PMI_SIZE": "2", "PMI_RANK": "1"},
        {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"},
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"},
        {"WORLD_SIZE": "2", "RANK": "0"},
    ]
    alone = [
        {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "64", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": "4", "PMI_SIZE": "1"},
        {"WORLD_SIZE": "1", "RANK": "0"},
    ]
    lines = succeeds(run([sys.executable, "-c", LAUNCHERS.format(variables=wrong + alone)]))
    assert lines[len(wrong) :] == ["alone 1 5"] * len(alone)
    for variables, line in zip(wrong, lines, strict=False):
        assert f"({next(iter(variables))}=2)" in line and "that library's own mpiexec" in line
        assert line.endswith(" 5")


@pytest.mark.all_cores
def test_process_vm_readv_denied_on_one_rank():
    job = run_ranks(2, *SURROUNDINGS, "denied_reads")
    assert succeeds(job) == ["shm may pull: 0"] * 2 and not job.stderr


@slow
def test_a_small_and_full_dev_shm():
    job = with_small_dev_shm(2, *SURROUNDINGS, "full_dev_shm")
    assert succeeds(job)[:2] == ["shm with free blocks: 0"] * 2


@slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_in_mid_call_leaves_nothing_in_dev_shm(name):
    job = with_small_dev_shm(3, "-m", "tests.jobs.faults.endings", "is_signalled", name)
    assert job.returncode != 0 and "fault at" in job.stdout
    # MPICH leaves a file of its own after any job that fails, with mpicoll or without.
    assert re.fullmatch(r"left:( mpich_\S+)*", job.stdout.splitlines()[-1])


@pytest.mark.exhaustive
def test_no_writable_cache():
    assert succeeds(run_ranks(2, *SURROUNDINGS, "no_cache", timeout=300)) == ["shm"] * 2


@pytest.mark.all_cores
def test_five_ranks_on_two_cores_do_not_spin_each_other_to_a_halt():
    cores = sorted(os.sched_getaffinity(0))[:2]
    succeeds(run_ranks(5, *SURROUNDINGS, "crowded", *cores, timeout=180))


@pytest.mark.parametrize(
    "level", ["funneled", *(pytest.param(each, marks=slow) for each in ("single", "serialized"))]
)
def test_below_thread_multiple_only_the_programs_thread_calls_mpi(level):
    succeeds(run_ranks(2, *SURROUNDINGS, "thread_level", level, timeout=180))


@pytest.mark.parametrize(
    "backend", ["shm", pytest.param("reference", marks=pytest.mark.exhaustive)]
)
def test_nothing_leaks(backend):
    arguments = ("-m", "tests.jobs.faults.leaks", 30_000, 200)
    job = run_ranks(2, *arguments, env={"MPICOLL_BACKEND": backend}, timeout=600)
    # For the part that grows least, of 7500 calls and 50 rings.
    allowed = {"KiB": 1024, "Python blocks": 500}
    lines = succeeds(job)
    assert len(lines) == 2
    for line in lines:
        held = json.loads(line)
        assert max(held.pop("MPI communicator handle")) < 25, line
        for name, samples in held.items():
            assert min(b - a for a, b in pairwise(samples)) <= allowed.get(name, 0), line


@pytest.mark.all_cores
@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize(
    ("ranks", "operations"), [(3, 1500), pytest.param(5, 10_000, marks=pytest.mark.exhaustive)]
)
def test_stress(backend, ranks, operations):
    options = (f"--backend={backend}", f"--operations={operations}", "-e1M", "--json")
    report = json.loads(
        "".join(succeeds(run_ranks(ranks, "-m", "mpicoll", "stress", *options, timeout=600)))
    )
    assert (report["wrong"], report["backend"]) == (0, backend)
    assert report["counts"]["asynchronous"] > 100 and report["counts"]["allreduce"] > 0


def test_stress_reports_a_wrong_result():
    spoil = (
        "import sys, mpicoll.cli; from mpicoll.kernels.reference import collectives as c;"
        "fold = c.fold; c.fold = lambda parts, *rest: fold(list(parts)[:1] * 2, *rest);"
        "mpicoll.cli.main(['stress', '--backend=reference', '--operations=300', '-e64K'])"
    )
    job = run_ranks(2, "-c", spoil)
    assert job.returncode == 1 and "WRONG on rank" in job.stderr, job.stderr
