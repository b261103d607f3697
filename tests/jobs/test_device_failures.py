"""A device that stalls or fails, and a peer that dies, after the ranks have agreed on a call."""

import re

import pytest

from tests import standins

START = """
import os, sys, time
import numpy as np, mpicoll
from tests.standins import Controls

vendor = sys.argv[1]
comm = mpicoll.init(backend=vendor, timeout=60)
memory, controls = comm.memory(), Controls(vendor)
x = memory.from_host(np.ones(4, np.int32))
comm.barrier()

def report(call):
    try:
        call()
    except mpicoll.MpicollError as error:
        os.write(1, f"rank {comm.rank} caught {type(error).__name__}: {error}\\n".encode())

def stall_rank_1():
    controls.stall(memory, comm.rank == 1)
    comm.allreduce(x, out=x)
"""
VENDORS = ["cuda", *(pytest.param(each, marks=pytest.mark.slow) for each in ("rocm", "mlu", "xpu"))]


@pytest.fixture
def fail(run_ranks):
    def fail(vendor, program):
        job = run_ranks(2, "-c", START + program, vendor, env=standins.environment(vendor))
        assert job.returncode != 0, job.stdout + job.stderr
        return job

    return fail


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_stalled_device_ends_in_the_timeout(fail, vendor):
    program = """
stall_rank_1()
comm.timeout = 0.5 if comm.rank == 0 else 60
report(lambda: memory.to_host(x))
report(comm.barrier)
while controls.communicators():
    time.sleep(0.01)
os.write(1, b"aborted\\n")
time.sleep(60 * comm.rank)
"""
    output = fail(vendor, program).stdout
    timeout = r"rank 0 caught CollectiveTimeoutError: .*allreduce.*no progress for 0\.5 s"
    assert re.search(timeout, output), output
    assert output.count("rank 0 caught") == 2
    assert "aborted" in output


@pytest.mark.slow
def test_a_program_that_makes_no_further_call_is_ended(fail):
    program = """
stall_rank_1()
comm.timeout = 0.5
time.sleep(50)
print("went on with an undefined result")
"""
    job = fail("cuda", program)
    assert "CollectiveTimeoutError" in job.stderr
    assert "ends the job" in job.stderr
    assert "went on" not in job.stdout


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_failing_status_on_one_rank_frees_the_other(fail, vendor):
    function = {"mlu": "cnclAllReduce", "xpu": "bkcl_all_reduce"}.get(vendor, "ncclAllReduce")
    program = f"""
controls.sabotage("{function}", comm.rank == 1)
report(lambda: memory.to_host(comm.allreduce(x)))
time.sleep(60 * comm.rank)
"""
    output = fail(vendor, program).stdout
    assert re.search(rf"rank 1 caught VendorError: \w*{function} failed", output), output
    assert "rank 0 caught PeerError" in output


@pytest.mark.slow
def test_a_peers_failure_reaches_a_rank_that_waits_in_its_framework(fail):
    program = """
controls.sabotage("ncclAllReduce", comm.rank == 1)
report(lambda: comm.allreduce(x))
time.sleep(50)
print("went on with an undefined result")
"""
    job = fail("cuda", program)
    assert re.search("PeerError: allreduce.*rank 1 .* ncclAllReduce failed", job.stderr), job.stderr
    assert "went on" not in job.stdout


def test_an_error_that_the_library_reports_later_is_raised(fail):
    program = """
stall_rank_1()
controls.sabotage("ncclCommGetAsyncError", comm.rank == 0)
report(comm.synchronize)
time.sleep(60 * comm.rank)
"""
    assert re.search("rank 0 caught VendorError.*NCCL reports", fail("cuda", program).stdout)


def test_a_rank_that_exits_with_work_stuck_on_its_device_ends_the_job(fail):
    program = """
stall_rank_1()
if comm.rank == 1:
    raise RuntimeError("the script's own fault")
report(comm.synchronize)
"""
    assert "the script's own fault" in fail("cuda", program).stderr


@pytest.mark.slow
def test_a_rank_that_never_calls_is_named_before_any_vendor_call(fail):
    program = """
before, comm.timeout = controls.calls("ncclAllReduce"), 0.5
time.sleep(60 * comm.rank)
report(lambda: comm.allreduce(x))
print("vendor calls:", controls.calls("ncclAllReduce") - before, flush=True)
"""
    output = fail("cuda", program).stdout
    assert re.search("rank 0 caught CollectiveTimeoutError.*waiting for rank 1", output), output
    assert "vendor calls: 0" in output
