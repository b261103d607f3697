"""The vendors' rules on threads, contexts and streams. The stand-ins abort where one is broken."""

import re

import pytest

from tests import standins

START = """
import os, sys, threading, time
import numpy as np, pytest, mpicoll
from tests import standins
from tests.standins import frameworks

vendor = sys.argv[1]
controls, comm = standins.controls(vendor), mpicoll.init(timeout=60)
frameworks.install("cupy", pytest.MonkeyPatch(), vendor if vendor == "rocm" else "cuda")
frameworks.current.ordinal = comm.rank

def values(seed, rank=comm.rank):
    return np.arange(30_000, dtype=np.int32) * (rank + 1) + seed

def check(memory, result, seed, ranks=range(comm.size)):
    assert (memory.to_host(result) == sum(values(seed, rank) for rank in ranks)).all()
"""


@pytest.fixture
def passes(run_ranks):
    def passes(vendor, program, ranks=2, hosts=None, **env):
        env |= standins.environment(vendor)
        job = run_ranks(ranks, "-c", START + program, vendor, env=env, hosts=hosts, timeout=120)
        assert job.returncode == 0, job.stdout + job.stderr

    return passes


@pytest.mark.parametrize(
    ("vendor", "ranks"), [("cuda", 2), pytest.param("mlu", 3, marks=pytest.mark.slow)]
)
def test_rings_launch_in_one_order_on_all_ranks(passes, vendor, ranks):
    program = """
rings = [comm.dup(backend=vendor) for _ in range(3)]
memory = rings[0].memory()
xs = [memory.from_host(values(seed)) for seed in range(4)]
after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
for round in range(12):
    # On the host, ranks may start calls on different rings in any order.
    order = np.roll(range(2), comm.rank * (round % 2))
    works = {seed: rings[seed].allreduce(xs[seed], async_op=True) for seed in order}
    received = rings[2].sendrecv(xs[2], after, before)
    for seed, work in works.items():
        check(memory, work.wait(), seed)
    check(memory, received, 2, [before])

def reduce_on(ring, seed):
    for _ in range(10):
        check(memory, ring.allreduce(xs[seed]), seed)

from concurrent.futures import ThreadPoolExecutor
rings.append(comm.split(comm.rank // 2).dup(backend="auto"))
with ThreadPoolExecutor(4) as pool:
    late = pool.submit(rings[3].allreduce, xs[3])  # It connects while the others launch.
    list(pool.map(reduce_on, rings[:3], range(3)))
check(memory, late.result(), 3, [rank for rank in range(comm.size) if rank // 2 == comm.rank // 2])
"""
    passes(vendor, program, ranks)


def test_no_rank_opens_a_context_on_anothers_gpu(passes):
    program = """
controls.reserve(1 - comm.rank)
ring = comm.dup(backend="cuda")
for library in (None, "cupy"):
    with frameworks.Stream():
        memory = ring.memory(library)
        x = memory.from_host(values(0))
        check(memory, ring.allreduce(x), 0)
        check(memory, ring.allreduce(x, async_op=True).wait(), 0)

class Stranger:
    __cuda_array_interface__ = x.__cuda_array_interface__

check(memory, ring.allreduce(Stranger()), 0)
memory = ring.memory()
controls.stall(memory)
total = ring.allreduce(memory.from_host(values(1)))
polls = controls.calls("ncclCommGetAsyncError")
while controls.calls("ncclCommGetAsyncError") == polls:  # The watchdog looks at everything.
    time.sleep(0.01)
comm.barrier()
controls.stall(memory, False)
check(memory, total, 1)
ring.close()
assert memory.device.binding.current_device() == 0
"""
    passes("cuda", program)


@pytest.mark.slow
@pytest.mark.parametrize("blocking", [0, 1])
def test_nccl_comm_blocking_may_have_either_value(passes, blocking):
    program = """
ring = comm.dup(backend="cuda")
x = (memory := ring.memory()).from_host(values(0))
check(memory, ring.allreduce(x), 0)
check(memory, ring.allgatherv(x)[: x.size], 0, [0])
"""
    passes("cuda", program, NCCL_COMM_BLOCKING=blocking)


@pytest.mark.slow
def test_scans_and_functions_go_through_the_host_across_hosts(passes):
    program = """
os.environ["STANDIN_HOST"], frameworks.current.ordinal = str(comm.rank), 0
ring = comm.dup(backend="cuda")
x = (memory := ring.memory("cupy")).from_host(values(0))
assert ring.backend == "twolevel"
assert ring.explain("scan", x).path == "staged"
assert ring.explain("allreduce", x, op=np.add).path == "fallback"
check(memory, ring.scan(x), 0, range(comm.rank + 1))
check(memory, ring.exscan(x), 0, range(comm.rank))
check(memory, ring.allreduce(x, np.add), 0)
assert controls.calls("ncclAllReduce") == 0
"""
    passes("cuda", program, hosts=[1, 1])


JAMMED = """
ring = comm.dup(backend=vendor)
x = ring.memory().from_host(values(0))
ring.barrier()
ring.timeout = 0.5 if comm.rank == 0 else 60
controls.jam(comm.rank == 0)
try:
    ring.allreduce(x)
except mpicoll.CollectiveTimeoutError:
    print("caught, with communicators left:", controls.communicators(), flush=True)
    raise
time.sleep(60)
"""


def test_a_launch_that_never_gets_through_raises(run_ranks):
    job = run_ranks(2, "-c", START + JAMMED, "cuda", env=standins.environment("cuda"))
    assert "caught, with communicators left: 0" in job.stdout, job.stderr
    assert "stand-in device" not in job.stderr


@pytest.mark.slow
def test_a_thread_that_is_stuck_inside_a_library_ends_the_job(run_ranks):
    job = run_ranks(2, "-c", START + JAMMED, "mlu", env=standins.environment("mlu"))
    assert job.returncode != 0
    assert re.search("CollectiveTimeoutError.*rank 0 .* ends the job", job.stderr, re.S), job.stderr
    assert "stand-in device" not in job.stderr


def test_the_per_thread_stream_is_another_on_each_thread(passes):
    program = """
ring = comm.dup(backend="cuda")

def in_thread(function):
    def body():
        frameworks.current.ordinal = comm.rank
        with frameworks.Stream(2):
            results.append(function(ring.memory("cupy")))

    results = []
    (thread := threading.Thread(target=body)).start()
    thread.join()
    return results[0]

def held_up(memory):
    x = memory.from_host(values(0))
    release = controls.hold(memory, 2)
    return ring.allreduce(x), release

first, release = in_thread(held_up)
threading.Timer(0.2, release).start()
second = in_thread(lambda memory: memory.to_host(ring.allreduce(memory.from_host(values(1)))))
check(ring.memory(), first, 0)
check(ring.memory(), second, 1)

class Stranger:
    def __init__(self, array):
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": 2}

def queued(memory):
    x, made = memory.from_host(values(9)), memory.from_host(values(2))
    memory.synchronize()
    threading.Timer(0.2, controls.hold(memory, 2)).start()
    with memory.device:
        memory.device.binding.copy(x.address, made.address, x.nbytes, 3, 2)
    return ring.allreduce(Stranger(x), async_op=True).wait()

check(ring.memory(), in_thread(queued), 2)
"""
    passes("cuda", program)


def test_a_stream_may_capture_a_graph_while_its_last_call_is_under_way(passes):
    program = """
ring = comm.dup(backend=vendor)
with frameworks.Stream():
    memory = ring.memory("cupy")
    controls.stall(memory)
    total = ring.allreduce(memory.from_host(values(0)))
    controls.capture(memory)
time.sleep(0.2)  # For the watchdog to look.
later = ring.allreduce(ring.memory().from_host(values(1)))
controls.capture(memory, False)
controls.stall(memory, False)
check(memory, total, 0)
check(ring.memory(), later, 1)
"""
    passes("rocm", program)
