"""No hang and no wrong result, whatever one rank does. The ranks' programs are in faults/."""

import functools
import json
import re
import time

import pytest

from tests.conftest import HOST_BACKENDS
from tests.harness.jobs import run_ranks
from tests.jobs.faults import injection
from tests.jobs.faults.survivable import SCENARIOS

slow = pytest.mark.slow
on_both = pytest.mark.parametrize("backend", ["shm", pytest.param("reference", marks=slow)])


def rarely(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def end(ranks, *arguments, backend="shm", within=None):
    """Run a program of endings.py, which must fail `within` seconds of its fault, if given."""
    env = {"MPICOLL_BACKEND": backend}
    job = run_ranks(ranks, "-m", "tests.jobs.faults.endings", *arguments, env=env, timeout=40)
    job.output = job.stdout + job.stderr
    if within:
        took = time.time() - float(re.search(r"fault at (\S+)", job.stdout)[1])
        assert job.returncode != 0 and took < within, f"{took:.1f} s\n{job.output}"
    return job


@functools.cache
def survived(backend):
    job = run_ranks(3, "-m", "tests.jobs.faults.survivable", backend, timeout=240)
    return job, dict(json.loads(line) for line in job.stdout.splitlines() if line.startswith('["'))


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_survivable(backend, name):
    job, failures = survived(backend)
    assert name in failures, job.stderr
    assert not failures[name], "\n".join(failures[name])


@on_both
@pytest.mark.parametrize("ending", ["breaking", *rarely("finishing")])
def test_rings_fail_and_close_through_their_trees(backend, ending):
    env = {"MPICOLL_RADIX": "4", "MPICOLL_BACKEND": backend}
    job = run_ranks(7, "-m", "tests.jobs.faults.trees", ending, env=env, timeout=120)
    assert job.stdout.count("all as expected") == 7, job.stdout + job.stderr


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_a_broken_ring_fails_the_job_though_every_error_was_caught(backend):
    job, _ = survived(backend)
    assert job.returncode == 1 and "ends the job: ring" in job.stderr


@on_both
@pytest.mark.parametrize(
    "when", ["plainly", "beside a thread", *rarely("with calls queued", "before init")]
)
def test_a_rank_raises(backend, when):
    job = end(3, "raises", when, backend=backend, within=5)
    assert job.stderr.count("LookupError: on purpose") == 1, job.stderr
    # Open MPI ends the others a moment after rank 1, so one may still report that rank's death.
    deaths = re.findall(r"PeerError: .* died", job.stderr.partition("LookupError: on purpose")[2])
    assert job.stderr.count("Traceback") <= 1 + len(deaths), job.stderr
    assert re.search(r"rank 1 on \S+ ends the job: uncaught LookupError", job.stderr)
    assert when == "beside a thread" or "exit handler of rank 1" in job.stdout


@pytest.mark.parametrize("when", ["hook before init", *rarely("hook after init")])
def test_the_programs_own_exception_hook_still_runs(when):
    job = end(2, "raises", when, within=5)
    assert job.stdout.count("the hook saw on purpose") == 1
    assert "rank 1 on" in job.stderr


@on_both
@pytest.mark.parametrize("how", ["return", *rarely("exit", "finalize")])
def test_a_rank_leaves(backend, how):
    job = end(2, "leaves", how, backend=backend, within=5)
    assert re.search(r"PeerError: .*rank 1 on \S+ left the ring", job.stderr), job.stderr


@slow
def test_a_rank_leaves_before_init():
    job = end(2, "leaves", "before init", within=10)
    assert re.search(r"rank 1 .*exited without calling|rank 1 .* exiting\s+improperly", job.stderr)


@on_both
@pytest.mark.parametrize("starter", ["mpicoll", "mpi4py"])
def test_ranks_may_finish_apart_and_their_calls_are_drained_at_exit(backend, starter):
    job = end(2, "finishes_late", starter, backend=backend)
    assert (job.returncode, job.output) == (0, "all arrived\n")


@slow
def test_a_rank_that_has_finished_waits_idly_until_ctrl_c():
    job = end(2, "waits_at_exit", within=3)
    assert float(re.search(r"share (\S+)", job.stdout)[1]) < 0.05


@on_both
def test_a_thousand_rings_are_closed_by_finalizers(backend):
    job = end(2, "leaves_rings_to_finalizers", backend=backend)
    assert (job.returncode, job.output) == (0, "")


def test_an_asynchronous_error_that_nobody_saw_fails_the_job():
    job = end(2, "ignores_an_error")
    assert job.returncode == 1 and "MismatchError at exit" in job.stderr and "(3,)" in job.stderr


def test_abort_gives_its_status_and_keeps_the_output():
    job = end(2, "aborts")
    assert job.returncode == 42 and "unflushed" in job.stdout


@on_both
@pytest.mark.parametrize("launcher", ["blind", *rarely("sees")])
def test_a_rank_is_killed(backend, launcher):
    job = end(4, "is_signalled", "SIGKILL", launcher, backend=backend, within=5)
    errors = re.findall(r"caught (.*)", job.stdout)
    # A launcher that sees it kills the others one by one, so the last may name more of them.
    dead = r"rank 2 on \S+" if launcher == "blind" else r"ranks? \d.*"
    assert all(re.match(f"PeerError: .*{dead} died", each) for each in errors), errors
    assert launcher == "sees" or len(errors) == 3, job.output
    assert "AssertionError" not in job.stderr


@pytest.mark.parametrize("meanwhile", ["recv", "another ring", *rarely("async")])
def test_an_error_of_mpi_names_the_dying_rank_and_spares_other_rings(meanwhile, tmp_path):
    program = "dies_with_a_message_under_way", meanwhile, tmp_path
    job = end(3, *program, backend="reference", within=5)
    assert len(re.findall(r"caught PeerError: .*rank 1 on \S+ died", job.stdout)) == 2, job.output
    assert job.stdout.count("the survivors are 2") == 2, job.output


@on_both
def test_a_rank_is_stopped(backend):
    job = end(4, "is_signalled", "SIGSTOP", backend=backend, within=10)
    # Rank 2 may hold up some ranks in one call and the rest in the next, which then name both.
    blame = r"waiting for (?:.*\(in .* and )?rank 2 on \S+ \(busy"
    named = re.findall(rf"[013] caught CollectiveTimeoutError: .*{blame}", job.stdout)
    assert len(named) == 3, job.output


@slow
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_a_rank_is_interrupted(backend):
    job = end(4, "is_signalled", "SIGINT", backend=backend, within=5)
    assert re.search(r"rank 2 on \S+ ends the job: uncaught KeyboardInterrupt", job.stderr)
    assert "AssertionError" not in job.stderr


@pytest.mark.parametrize("starter", ["mpicoll", *rarely("mpi4py")])
def test_init_times_out(starter):
    job = end(2, "stalls_before_init", starter, "timeout")
    assert job.returncode != 0
    assert re.search(r"CollectiveTimeoutError:? init: rank 0 .* waited 0.5 s", job.stderr)


@pytest.mark.parametrize("starter", ["mpicoll", *rarely("mpi4py")])
def test_ctrl_c_ends_init(starter):
    end(2, "stalls_before_init", starter, "ctrl-c", within=4)


def test_ranks_that_differ_in_version_or_settings_all_raise_and_can_start_again():
    job = end(2, "differs", "version,backend,chunk,invalid,timeout")
    assert job.returncode == 0, job.output
    for line in (
        r"version [01] MismatchError .*mpicoll version.*rank 1 on \S+: '0.0.1'",
        r"backend [01] MismatchError .*MPICOLL_BACKEND.*'shm'.*rank 1 on \S+: 'reference'",
        r"chunk [01] MismatchError .*MPICOLL_CHUNK_BYTES.*rank 1 on \S+: 128",
        r"invalid (0 PeerError .*rank 1 on|1 ValueError) .*MPICOLL_TIMEOUT.*'soon'",
        r"timeout (0 works with 1800.0|1 works with 77.0) 2",
    ):
        assert len(re.findall(line, job.stdout)) == 2, f"{line}\n{job.stdout}"


@pytest.mark.all_cores
@pytest.mark.parametrize("seed", [3, *rarely(0, 1, 2, *range(4, 10))])
def test_a_fault_at_a_random_moment(seed):
    assert injection.inject(seed) < 15
