"""The benchmark gives each library the same work, times it fairly, and sees wrong values."""

import time

import numpy as np
import pytest

from mpicoll.commands.bench import entries, with_mpi4py
from mpicoll.commands.bench.cases import IN_PLACE, MODES, OPS, Case
from mpicoll.commands.bench.suite import OURS, Result
from mpicoll.commands.bench.timing import REWRITE_FROM, Method, Timing, race
from mpicoll.commands.bench.workload import Workload
from mpicoll.dtypes import REDUCIBLE, REDUCTIONS

pytestmark = pytest.mark.ranks(1, 2, 3)

FLOAT32 = np.dtype(np.float32)


def case_of(name, ranks, size=40_004, **options):
    return Case(OPS[name], FLOAT32, "sum" if OPS[name].reduces else None, size, ranks, **options)


def wrong_in(entry, root):
    return entry.call_once(entry.start(), root)[1]


@pytest.mark.parametrize("name", OPS)
def test_both_libraries_get_the_expected_values_in_every_mode(world, name):
    for mode in MODES:
        workload = Workload(case_of(name, world.size, mode=mode), world.rank)
        for entry in entries.ours(world, workload), with_mpi4py.entry(workload):
            assert wrong_in(entry, world.size - 1) == 0, entry.statement


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("barrier", "roundtrip")])
def test_a_call_that_does_nothing_is_all_wrong(world, name):
    workload = Workload(case_of(name, world.size), world.rank)
    idle = entries.Entry(workload, "pass", {"y": workload.y})
    assert wrong_in(idle, world.rank) == workload.y.size > 0


@pytest.mark.parametrize("place", [0, 5000, -1])
def test_one_changed_bit_is_one_wrong_value(world, place):
    entry = entries.ours(world, Workload(case_of("allgather", world.size), world.rank))
    entry.statement += f"\ny.view('u4')[{place}] ^= 1"
    assert wrong_in(entry, 0) == 1


@pytest.mark.ranks(3)
def test_every_dtype_and_reduction_is_verified(world):
    with world.dup(backend="reference") as comm:
        for dtype in REDUCIBLE:
            for reduction in (name for name, types in REDUCTIONS.items() if dtype in types):
                case = Case(OPS["allreduce"], dtype, reduction, 1000, comm.size)
                entry = entries.ours(comm, Workload(case, comm.rank))
                assert wrong_in(entry, 0) == 0, case
                entry.statement = "y[...] = x"
                assert wrong_in(entry, 0) > 0, case


def test_shared_arrays_come_from_the_ring(world):
    case = case_of("reduce_scatter", world.size, mode=IN_PLACE, shared=True)
    plain = Workload(case, world.rank)
    workload = entries.workload_for(world, case, plain)
    assert workload is not plain
    assert wrong_in(entries.ours(world, workload), 0) == 0


def test_libraries_take_turns_and_roots_rotate(world):
    log = []
    workload = Workload(case_of("broadcast", world.size, 8), world.rank)
    field = {
        name: entries.Entry(workload, f"log.append(({name!r}, root))", {"log": log, "y": None})
        for name in "ab"
    }
    race(world, field, Method(repeats=2, calls=3, warmup=0, verify=False))
    assert "".join(name for name, _ in log) == "ab" + "aaabbb" + "bbbaaa"
    for library in "ab":
        roots = [root for name, root in log if name == library]
        assert roots == [call % world.size for call in range(7)]


@pytest.mark.parametrize("size", [REWRITE_FROM - 4, REWRITE_FROM])
def test_large_inputs_are_rewritten_before_each_call(world, size):
    seen = []
    workload = Workload(case_of("allreduce", world.size, size), world.rank)
    names = {"seen": seen, "x": workload.x, "y": None}
    entry = entries.Entry(workload, "seen.append(x[-1] >= 0); x[-1] = -1", names)
    race(world, {"a": entry}, Method(repeats=1, calls=3, warmup=0, verify=False))
    assert seen[1:] == [True, size >= REWRITE_FROM, size >= REWRITE_FROM]


def test_the_slowest_rank_sets_the_time(world):
    workload = Workload(case_of("allreduce", world.size, 8), world.rank)
    names = {"sleep": time.sleep, "y": None}
    entry = entries.Entry(workload, "if rank == ranks - 1: sleep(0.005)", names)
    timing = race(world, {"a": entry}, Method(repeats=2, calls=2, warmup=0, verify=False))["a"]
    assert min(timing.samples) >= 0.005


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("name", "factor"), [("allreduce", 1.5), ("allgather", 0.75), ("reduce", 1), ("sendrecv", 1)]
)
def test_bandwidths_follow_nccl_tests_from_the_median(name, factor):
    result = Result(case_of(name, 4, 4000), {OURS: Timing("", [9.0, 2e-6, 1e-6])})
    assert (result.algbw(), result.busbw()) == pytest.approx((2, 2 * factor))
