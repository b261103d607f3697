"""The benchmark gives each library the same work, times it fairly, and sees wrong values."""

import time

import numpy as np
import pytest

from mpicoll.commands.bench import calls, composites
from mpicoll.commands.bench.calls import REWRITE_FROM, CheckedCall
from mpicoll.commands.bench.measuring import OURS, Measurement, race_checked
from mpicoll.commands.bench.workload import (
    COMPOSITES,
    EXACT_DOT,
    EXACT_SUM,
    IN_PLACE,
    MODES,
    OPS,
    Problem,
    Workload,
)
from mpicoll.commands.timing import Contender, Schedule, Timing, race
from mpicoll.dtypes import REDUCIBLE, REDUCTIONS

pytestmark = pytest.mark.ranks(1, 2, 3)

FLOAT32 = np.dtype(np.float32)
NAMES_OF_COMPOSITES = [op.name for op in COMPOSITES]


def case_of(name, ranks, size=40_004, **options):
    op = OPS[name]
    return Problem(op, FLOAT32, "sum" if op.reduces else None, size, ranks, **options)


def on_arrays(workload, statement, **names):
    return CheckedCall(workload, statement, {"x": workload.x, "y": workload.y, **names})


@pytest.mark.parametrize("name", OPS)
def test_both_libraries_get_the_expected_values_in_every_mode(world, name):
    for mode in MODES:
        workload = Workload(case_of(name, world.size, mode=mode), world.rank)
        for call in calls.ours(world, workload.case, workload), calls.with_mpi4py(workload):
            assert call.try_once(world.size - 1) == 0, call.timing.statement


@pytest.mark.parametrize("name", sorted({*OPS} - {"barrier", "roundtrip", *NAMES_OF_COMPOSITES}))
def test_a_call_that_does_nothing_is_all_wrong(world, name):
    workload = Workload(case_of(name, world.size), world.rank)
    assert on_arrays(workload, "pass").try_once(world.rank) == workload.y.size > 0


@pytest.mark.parametrize("place", [0, 5000, -1])
def test_one_changed_bit_is_one_wrong_value(world, place):
    workload = Workload(case_of("allgather", world.size), world.rank)
    statement = f"comm.allgather(x, out=y).view('u4')[{place}] ^= 1"
    assert on_arrays(workload, statement, comm=world).try_once(0) == 1


@pytest.mark.ranks(3)
def test_every_dtype_and_reduction_is_verified(world):
    with world.dup(backend="reference") as comm:
        for dtype in REDUCIBLE:
            for reduction in (name for name, types in REDUCTIONS.items() if dtype in types):
                case = Problem(OPS["allreduce"], dtype, reduction, 1000, comm.size)
                call = calls.ours(comm, case)
                assert call.try_once(0) == 0, case
                assert on_arrays(call.workload, "y[...] = x").try_once(0) > 0, case


@pytest.mark.parametrize("op", COMPOSITES, ids=NAMES_OF_COMPOSITES)
def test_composites_are_verified_in_each_dtype(world, op):
    damages = ["y = np.nextafter(y.real, y.real * 2)"]
    if op not in (EXACT_SUM, EXACT_DOT):
        damages = ["y[1][-1] += 1", "y[0].view('u1')[0] ^= 1"]
    for dtype in COMPOSITES[op]:
        workload = Workload(
            Problem(op, dtype, None, 13_000 * dtype.itemsize, world.size), world.rank
        )
        statement, names, judge = composites.ours(world, workload)
        with np.errstate(all="ignore"):
            assert CheckedCall(workload, statement, names, judge).try_once(0) == 0, dtype
        for damage in damages * (dtype.itemsize > 2):
            spoilt = CheckedCall(workload, f"{statement}; {damage}", names | {"np": np}, judge)
            assert spoilt.try_once(0) == 1, (dtype, damage)


@pytest.mark.parametrize("op", [EXACT_SUM, EXACT_DOT], ids=["sum", "dot"])
def test_an_exact_sum_is_timed_beside_an_ordinary_one_of_the_same_terms(world, op):
    case = Problem(op, np.dtype(np.float64), None, 80_000, world.size)
    (workload := Workload(case, world.rank)).reset()
    both = calls.ours(world, case, workload), calls.with_mpi4py(workload)
    exact, (ordinary,) = (call.run([0])[1] for call in both)
    assert ordinary == pytest.approx(exact, rel=1e-10)


def test_the_mean_of_a_scan_is_over_its_own_ranks(world):
    workload = Workload(Problem(OPS["scan"], FLOAT32, "avg", 400, world.size), world.rank)
    assert calls.with_mpi4py(workload).try_once(0) == 0


def test_shared_arrays_come_from_the_ring(world):
    case = case_of("reduce_scatter", world.size, mode=IN_PLACE, shared=True)
    plain = Workload(case, world.rank)
    call = calls.ours(world, case, plain)
    assert call.workload is not plain
    assert call.try_once(0) == 0


def test_libraries_take_turns_and_roots_rotate(world):
    log = []
    workload = Workload(case_of("broadcast", world.size, 8), world.rank)
    field = {name: on_arrays(workload, f"log.append(({name!r}, root))", log=log) for name in "ab"}
    race_checked(world, field, Schedule(repeats=2, calls=3, warmup=0), verify=False)
    assert "".join(name for name, _ in log) == "ab" + "aaabbb" + "bbbaaa"
    for library in "ab":
        roots = [root for name, root in log if name == library]
        assert roots == [call % world.size for call in range(7)]


@pytest.mark.parametrize("size", [REWRITE_FROM - 4, REWRITE_FROM])
def test_large_inputs_are_rewritten_before_each_call(world, size):
    seen = []
    workload = Workload(case_of("allreduce", world.size, size), world.rank)
    call = on_arrays(workload, "seen.append(x[-1] >= 0); x[-1] = -1", seen=seen)
    race_checked(world, {"a": call}, Schedule(repeats=1, calls=3, warmup=0), verify=False)
    assert seen[1:] == [True, size >= REWRITE_FROM, size >= REWRITE_FROM]


def test_the_slowest_rank_sets_the_time(world):
    dawdler = Contender(lambda: time.sleep(0.005 * (world.rank == world.size - 1)))
    race(world, [dawdler], Schedule(repeats=2, calls=2, warmup=0))
    assert min(dawdler.timing.samples) >= 0.005


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("name", "factor"), [("allreduce", 1.5), ("allgather", 0.75), ("reduce", 1), ("sendrecv", 1)]
)
def test_bandwidths_follow_nccl_tests_from_the_median(name, factor):
    result = Measurement(case_of(name, 4, 4000), {OURS: Timing("", [9.0, 2e-6, 1e-6])})
    assert (result.algbw(), result.busbw()) == pytest.approx((2, 2 * factor))
