"""allreduce_many gives what allreduce would give for each array."""

import numpy as np
import pytest

import mpicoll
from mpicoll.conformance import oracle
from mpicoll.conformance.layouts import LAYOUTS, laid_out
from mpicoll.dtypes import BFLOAT16
from tests.ranks.checks import REPEATS, assert_same, everyone

KINDS = [
    *[((3, 4), "f4"), ((), "f4"), ((0, 2), "f4"), ((70_000,), "f4"), ((5,), "f4")],
    *[((7,), BFLOAT16), ((2, 2), BFLOAT16), ((9,), "i8"), ((2, 3), "i8"), ((4,), bool)],
]


def lists(comm, kinds, seed, op="sum"):
    """This rank's arrays, and what each must reduce to."""
    inputs = [everyone(comm, *kind, 100 * seed + i) for i, kind in enumerate(kinds)]
    return [each[comm.rank] for each in inputs], [oracle.reduced(each, op) for each in inputs]


def assert_all_same(found, expected):
    assert type(found) is list
    for i, pair in enumerate(zip(found, expected, strict=True)):
        assert_same(*pair, f"array {i}")


@pytest.mark.parametrize("op", ["sum", "max"])
@pytest.mark.parametrize("out", ["new", "given", "in place"])
def test_arrays_of_many_kinds(comm, op, out):
    for seed in REPEATS:
        xs, totals = lists(comm, KINDS, seed, op)
        before = [x.copy() for x in xs]
        outs = {"new": None, "given": [np.zeros_like(x) for x in xs], "in place": xs}[out]
        found = comm.allreduce_many(xs, op, out=outs)
        assert_all_same(found, totals)
        assert_all_same(xs, totals if outs is xs else before)
        assert outs is None or all(a is b for a, b in zip(found, outs, strict=True))


def test_lists_that_look_alike(comm):
    plain = [((4,), "f4"), ((2, 4), "f4")]
    others = [plain[::-1], [((4,), "i4"), plain[1]], [((8,), "f4"), plain[0]], plain[:1], plain * 2]
    for seed, kinds in enumerate([plain] * 4 + [*others, plain] * 3):
        xs, totals = lists(comm, kinds, seed)
        assert_all_same(comm.allreduce_many(xs), totals)


def test_ranks_may_differ_in_layout(comm):
    for seed, layout in enumerate(["contiguous"] * 3 + list(LAYOUTS)):
        xs, totals = lists(comm, [((4, 6), "f4"), ((3, 2), "f4")], seed)
        if comm.rank == 0:
            xs = [laid_out(x, layout) for x in xs]
        outs = None if layout == "read-only" else xs
        assert_all_same(comm.allreduce_many(xs, out=outs), totals)


def test_more_than_fits_one_transfer(comm):
    for seed in range(2):
        xs, totals = lists(comm, [((20_000 + i,), "i8") for i in range(30)], seed)
        assert_all_same(comm.allreduce_many(tuple(xs)), totals)


@pytest.mark.parametrize("length", [3, 100_000])
def test_an_out_may_be_another_input_of_the_list(comm, length):
    for seed in REPEATS:
        xs, totals = lists(comm, [((length,), "i4")] * 2, seed)
        assert_all_same(comm.allreduce_many(xs, out=xs[::-1]), totals)


@pytest.mark.parametrize("length", [3, 100_000])
def test_an_array_listed_twice_is_reduced_once(comm, length):
    for seed in REPEATS:
        xs, totals = lists(comm, [((length,), "i4")], seed)
        assert_all_same(comm.allreduce_many(xs * 2, out=xs * 2), totals * 2)


def test_scalars_and_no_arrays_at_all(comm):
    for _ in REPEATS:
        assert comm.allreduce_many([]) == []
        found = comm.allreduce_many([1.5, 2, np.float32(3)])
        assert found == [1.5 * comm.size, 2 * comm.size, 3 * comm.size]
        assert [type(each) for each in found] == [float, int, np.float32]


def test_bad_arguments(comm):
    x = np.ones(3)
    for kind, text, xs, options in [
        (TypeError, "list of arrays", x, {}),
        (TypeError, r"xs\[1\]", [x, "text"], {}),
        (TypeError, "not defined for int64", [x, np.arange(2)], {"op": "avg"}),
        (ValueError, "out has 1 arrays", [x, x], {"out": [x]}),
        (ValueError, r"out\[0\]", [x], {"out": [np.ones(4)]}),
    ]:
        with pytest.raises(kind, match=text):
            comm.allreduce_many(xs, **options)


@pytest.mark.mpi(min_size=2)
def test_lists_that_differ_only_in_where_they_are_cut(comm):
    for _ in REPEATS:
        comm.allreduce_many(xs := [np.ones(2), np.ones(3)])
    with pytest.raises(mpicoll.MismatchError, match=r"xs\[0\]"):
        comm.allreduce_many(xs := xs[::-1] if comm.rank == 0 else xs, out=xs)
    assert all((x == 1).all() for x in xs)


def test_ranks_that_spell_the_same_list_differently(comm):
    n = comm.size
    for _ in REPEATS:
        assert comm.allreduce_many([], "sum" if comm.rank else np.str_("sum")) == []
        xs, totals = lists(comm, [((3,), "f8"), ((2, 2), "i4")], 0)
        scalar = float(comm.rank) if comm.rank else np.zeros(())
        first, total, last = comm.allreduce_many([xs[0], scalar, xs[1]])
        assert_all_same([first, last], totals)
        assert total == n * (n - 1) / 2
        (wide,) = comm.allreduce_many([np.full(2, comm.rank + 1, np.longdouble)])
        assert wide.tolist() == [n * (n + 1) / 2] * 2
