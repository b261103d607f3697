"""Arguments count by value, results are the caller's own, and no meaning is dropped silently."""

import enum
import random
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest

import mpicoll
from mpicoll.dispatch.agreement import Agreement
from tests.ranks.checks import REPEATS, assert_same, everyone, expected


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("async_op", [False, True])
def test_options_that_are_changed_in_place(comm, library, async_op):
    make = pytest.importorskip(library).asarray
    root, axis, counts, works = make(0), make(0), make([0] * comm.size), []
    for step in range(6):
        root[...], axis[...], counts[...] = step % comm.size, step % 2, 0
        counts[step % comm.size] = 2
        x = everyone(comm, (2, 2), seed=step)[comm.rank]
        works.append(comm.broadcast(x, root=root, async_op=async_op))
        works.append(comm.allgather(x, axis=axis, async_op=async_op))
        works.append(comm.reduce_scatterv(x, counts, async_op=async_op))
    found = iter([work.wait() if async_op else work for work in works])
    for step in range(6):
        inputs, rows = everyone(comm, (2, 2), seed=step), np.eye(comm.size, dtype=int) * 2
        assert_same(next(found), inputs[step % comm.size])
        assert_same(next(found), np.concatenate(inputs, step % 2))
        result = expected(comm, "reduce_scatterv", inputs, counts=rows[step % comm.size])
        assert_same(next(found), result)


@pytest.mark.parametrize("bad", [1 << 63, 1 << 64, -(1 << 70), (1 << 28) - 1, None, 0.0])
def test_an_option_that_only_resembles_a_cached_one(comm, bad):
    for _ in REPEATS:
        comm.gather(np.ones(2), root=0, axis=0), comm.gather(np.ones(2), root=0, axis=-1)
    for options in ({"root": bad}, {"axis": bad}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            comm.gather(np.ones(2), **options)


def records(comm, rank, rows):
    array = np.zeros(rows, [("x", "f4"), ("z", "i2"), ("y", "f8")])
    for seed, name in enumerate("xyz"):
        array[name] = np.arange(rows) + 100 * rank + 1000 * seed
    return array


@pytest.mark.parametrize("name", ["broadcast", "alltoall", "alltoallv", "allgather", "scatterv"])
@pytest.mark.parametrize("rows", [1, 9000])
def test_a_view_of_some_fields_is_all_that_is_written(comm, name, rows):
    inputs = [records(comm, rank, rows * comm.size)[["x", "y"]] for rank in range(comm.size)]
    result = expected(comm, name, inputs)
    for _ in REPEATS:
        whole = records(comm, comm.rank, len(result))
        out = whole[["x", "y"]]
        in_place = len(result) == len(inputs[0])
        getattr(comm, name)(out if in_place else inputs[comm.rank], out=out)
        assert whole[["x", "y"]].tolist() == result.tolist()
        assert_same(whole["z"], records(comm, comm.rank, len(result))["z"])


@pytest.mark.parametrize("name", ["allgather", "allgatherv", "broadcast"])
def test_renaming_the_fields_of_one_array_changes_no_other(comm, name):
    def call():
        x = np.array([(1, (2, 3))], [("a", "i4"), ("inner", [("b", "i4"), ("c", "i4")])])
        return x, getattr(comm, name)(None if name == "broadcast" and comm.rank else x)

    _, kept = call()
    for _ in REPEATS:
        for array in call():
            assert (array["a"][0], array["inner"]["b"][0]) == (1, 2)
            array.dtype["inner"].names = ("c", "b")
            array.dtype.names = ("inner", "a")
    assert (kept["a"][0], kept["inner"]["b"][0]) == (1, 2)


def test_python_s_numbers_add_as_in_python(comm):
    n, level = comm.size, enum.IntEnum("level", "low high")
    for _ in REPEATS:
        cases = [
            (comm.allreduce(True), n),
            (comm.allreduce(comm.rank == 0, "max"), True),
            (comm.allreduce(2**62), n * 2**62),
            (comm.allreduce(-(2**63) if comm.rank == 0 else -1), -(2**63) - n + 1),
            (comm.allreduce(10**30 + comm.rank, "min"), 10**30),
            (comm.allreduce(2**40, "prod"), 2 ** (40 * n)),
            (comm.allreduce(comm.rank, "avg"), (n - 1) / 2),
            (comm.allreduce(level.high), 2 * n),
            (comm.scan(2**62), (comm.rank + 1) * 2**62),
            (comm.exscan(2**62), comm.rank * 2**62),
            (comm.exscan(3), comm.rank * 3),
            (comm.reduce(2**62), None if comm.rank else n * 2**62),
            (comm.allreduce_many([True, 2**62])[1], n * 2**62),
            (comm.allreduce_many([2**70, np.array(2.0) if comm.rank else 2.0])[0], n * 2**70),
            (comm.allreduce_many([3, np.array(2.0) if comm.rank else 2.0], "avg")[0], 3.0),
            (comm.allreduce(0 if comm.rank else 0.5), 0.5),
            (comm.broadcast(0 if comm.rank else 0.5), 0.5),
        ]
        assert [(type(found), found) for found, _ in cases] == [(type(v), v) for _, v in cases]
        assert comm.allreduce(0 if comm.rank else np.float32(0.5)) == 0.5
        assert comm.allgather(comm.rank or 0.5).tolist() == [0.5, *range(1, n)]


def test_arrays_with_units_or_labels(comm):
    units, pandas = pytest.importorskip("astropy.units"), pytest.importorskip("pandas")
    length = np.ones(2) * (units.m if comm.rank else units.km)
    for x in (length, pandas.Series([1.0, 2.0], ["a", "b"]), pandas.DataFrame({"unit": [1.0]})):
        for call in (comm.allreduce, comm.scan, comm.minloc, lambda x: comm.allreduce_many([x])):
            with pytest.raises(TypeError, match=rf"{type(x).__name__}.*np\.asarray"):
                call(x)
    with pytest.raises(TypeError, match="out is a Quantity"):
        comm.allreduce(np.ones(2), out=length)
    assert comm.allreduce_object(length)[0].to_value("m") == pytest.approx(999 + comm.size)
    assert comm.allgather(length.to("km")).tolist() == [1, 1] + [0.001] * (2 * comm.size - 2)
    if comm.size > 1:
        with pytest.raises(mpicoll.MismatchError, match="km"):
            comm.allgather(length)


def test_a_tangent_is_not_dropped(comm):
    torch = pytest.importorskip("torch")
    for _ in REPEATS:
        comm.allreduce(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        assert comm.allreduce(torch.ones(2)).tolist() == [comm.size] * 2
        with pytest.raises(ValueError, match="tangent"):
            comm.allreduce(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
    with pytest.raises(ValueError, match="tangent"):
        torch.func.jvp(comm.allreduce, (torch.ones(2),), (torch.ones(2),))


def test_no_memory_is_taken_for_a_wrong_guess(comm):
    large = np.zeros(1 << 22)
    for _ in REPEATS:
        comm.broadcast(None if comm.rank else large)
    tracemalloc.start()
    found = comm.broadcast(None if comm.rank else np.arange(3.0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.tolist() == [0, 1, 2] and peak < 1 << 20


@pytest.mark.mpi(min_size=2)
def test_python_s_numbers_beside_numpy_s(comm):
    level = enum.IntEnum("level", "low high")  # It cannot be pickled.
    for _ in REPEATS:
        assert comm.allreduce(np.int64(1) if comm.rank else 2**62) == 2**62 + comm.size - 1
        assert comm.allreduce(0.5 if comm.rank else level.high) == 2 + (comm.size - 1) / 2
        assert comm.minloc(np.float32(0.5) if comm.rank else 0.1) == (np.float32(0.1), 0)


def test_no_kind_of_number_changes_what_a_later_call_gives(comm, world):
    """The reference makes no second try, and so remembers nothing."""

    def outcome(ring, name, x, op, async_op):
        try:
            found = getattr(ring, name)(x, *[op] * ("gather" not in name), async_op=async_op)
            return repr(found.wait() if async_op else found)
        except (mpicoll.MismatchError, mpicoll.PeerError, TypeError, OverflowError) as error:
            return type(error), name in str(error), "of ints" in str(error)

    kinds = [int, int, int, float, float, np.float32, np.float64, np.int64, lambda n: n << 39]
    draw = random.Random(7).choice
    with world.dup(backend="reference") as reference:
        for turn in range(200):
            name, op = (
                draw(["allreduce", "reduce", "exscan", "allgather", "gather"]),
                draw(["sum", "sum", "max", "bor"]),
            )
            pair = draw(kinds), draw(kinds)
            x = [draw(pair) for _ in range(comm.size)][comm.rank](2**24 + 1 + comm.rank + turn)
            call = name, x, op, turn % 5 == 0
            assert outcome(comm, *call) == outcome(reference, *call), call


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_a_loop_adds_an_int_to_floats_without_comparing_requests(world, kind):
    def add(n):
        assert type(whole := world.allreduce(n)) is int and whole == n * world.size
        found = world.allreduce(kind(n + 0.5) if world.rank else n)
        assert found == n * world.size + (world.size - 1) / 2
        assert type(found) is (kind if world.rank else float)

    for n in REPEATS:
        add(n)
    with patch.object(Agreement, "compare", autospec=True, side_effect=Agreement.compare) as spy:
        add(9)
    assert spy.called == (world.explain("allreduce").backend == "reference")


@pytest.mark.parametrize("kind", [np.int32, np.array])
def test_an_int_beside_floats_with_a_root_of_numpy_s(comm, kind):
    with comm.dup() as ring:
        root = ring.size - 1
        for _ in REPEATS:
            found = ring.reduce(ring.rank and 0.5, "max", root=kind(root))
            assert found == (ring.rank and 0.5 if ring.rank == root else None)


@pytest.mark.mpi(min_size=2)
def test_ints_that_differ_in_width_are_not_gathered_as_floats(comm):
    for _ in REPEATS:
        assert comm.allgather(2**63 + comm.rank)[1] == 2**63 + 1
        assert comm.allgather(comm.rank)[1] == 1
        with pytest.raises(mpicoll.PeerError if comm.rank else OverflowError):
            comm.allgather(1 if comm.rank else 2**63 + 1)


def test_a_function_gets_python_s_numbers_as_they_are(comm):
    for turn in REPEATS:
        assert comm.allreduce(comm.rank * 10**30 + turn, max) == (comm.size - 1) * 10**30 + turn
        found = comm.allreduce(comm.rank + 0.5 if comm.rank else turn == 0 or turn, min)
        assert repr(found) == repr(min([turn == 0 or turn, 1.5][: comm.size]))


def test_a_large_int_needs_an_out_that_holds_it(comm):
    with pytest.raises(ValueError, match="shape"):
        comm.allreduce(2**63 - 1, "max" if comm.size == 1 else "sum", out=np.zeros(3, np.int64))
    with pytest.raises(OverflowError):
        comm.allreduce(2**70, out=np.zeros((), np.int64))
    with pytest.raises(TypeError, match="needs a list"):
        comm.alltoall_object(np.zeros(()))
    assert comm.allreduce(1) == comm.size
