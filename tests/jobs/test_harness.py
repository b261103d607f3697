"""The harness must report what goes wrong on any one rank, and never hang or skip quietly."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from tests.harness.jobs import ROOT, run
from tests.jobs.faults.ordering import until

SUITE = """
import os, time
import pytest

pytestmark = pytest.mark.mpi

@pytest.fixture
def mpi():
    from mpi4py import MPI
    return MPI.COMM_WORLD

def test_fails_on_one_rank(mpi):
    assert mpi.rank != 2, "wrong value"
    mpi.Barrier()

def test_hangs(mpi):
    mpi.Barrier()  # So that rank 1's time is up before that of the others' next test.
    if mpi.rank == 1:
        time.sleep(600)

def test_passes_afterwards(mpi):
    assert mpi.allgather(mpi.rank) == [0, 1, 2]

def test_skips():
    pytest.skip("a stated reason")

def test_lacks_a_module(mpi):
    mpi.Barrier()  # The failure ends the job, so all must have recorded the tests before.
    pytest.importorskip("no_such_module")

@pytest.mark.slow
def test_slow():
    raise AssertionError

def test_dies(mpi):
    if mpi.rank == 1:
        os._exit(0)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = slow\n")
    (folder / "conftest.py").write_text("pytest_plugins = ['tests.harness.plugin']\n")
    (folder / "test_sample.py").write_text(SUITE)
    return folder


@pytest.fixture(scope="module")
def outcomes(project):
    options = ["--ranks=3", "--hang-seconds=3", "--require-imports", "--junitxml=report.xml"]
    environment = os.environ | {"PYTHONPATH": ROOT}
    job = run([sys.executable, "-m", "pytest", *options], cwd=project, env=environment, timeout=180)
    assert job.returncode == 1, job.stdout + job.stderr
    return {
        case.get("name").removesuffix("[n=3]"): [f"{part.tag}: {part.text}" for part in case]
        for case in ElementTree.parse(project / "report.xml").iter("testcase")
    }


def test_a_failure_on_one_rank_gives_one_report_that_names_it(outcomes):
    (report,) = outcomes["test_fails_on_one_rank"]
    assert report.startswith("failure: failed on rank 2;")
    assert "wrong value" in report


def test_a_hang_is_cut_off_with_its_stack(outcomes):
    (report,) = outcomes["test_hangs"]
    assert report.startswith("failure: did not finish on rank 1\n")
    assert "in test_hangs" in report


def test_a_rank_that_exits_with_status_zero_is_a_failure(outcomes):
    (report,) = outcomes["test_dies"]
    assert report.startswith("failure: did not finish on")
    assert "rank 1" in report


def test_tests_after_a_failure_still_run(outcomes):
    assert outcomes["test_passes_afterwards"] == []


def test_skips_give_their_reason_and_missing_modules_can_fail(outcomes):
    assert "a stated reason" in outcomes["test_skips"][0]
    assert outcomes["test_lacks_a_module"][0].startswith("failure")
    assert "test_slow" not in outcomes


def test_under_a_plain_mpiexec_one_report_names_the_rank(run_ranks, project):
    job = run_ranks(3, "-m", "pytest", "--with-mpi", "-k", "one_rank", cwd=project)
    assert job.returncode != 0
    assert job.stderr.count("FAILED on rank 2") == 1
    assert job.stdout.count("test session starts") == 1


def test_a_job_past_its_time_is_killed_with_its_ranks(run_ranks, tmp_path, monkeypatch):
    def once_the_ranks_run(job, input=None, timeout=None, real=subprocess.Popen.communicate):
        if script in job.args:
            until(lambda: len(os.listdir(tmp_path)) == 2)
        return real(job, input, timeout)

    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    monkeypatch.setattr(subprocess.Popen, "communicate", once_the_ranks_run)
    script = "import os, time; open(str(os.getpid()), 'w'); time.sleep(600)"
    with pytest.raises(pytest.fail.Exception, match=r"(?s)cut off after 2 s.*python\S* was"):
        run_ranks(2, "-c", script, timeout=2, cwd=tmp_path)
    ranks = {int(path.name) for path in tmp_path.iterdir()}
    assert len(ranks) == 2
    until(lambda: all(map(is_gone, ranks)))
