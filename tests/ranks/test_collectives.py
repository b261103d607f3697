"""Every blocking array call against the oracle: sizes, shapes, roots, axes and layouts."""

import random

import pytest

from mpicoll.collectives import COLLECTIVES
from mpicoll.conformance.cases import CALLS, DTYPES, MANY, Case
from mpicoll.conformance.layouts import LAYOUTS
from mpicoll.dtypes import REDUCTIONS
from tests.ranks.checks import check

WITH_ARRAYS = [call for call in CALLS if call != "barrier"]
each_call = pytest.mark.parametrize("call", WITH_ARRAYS)
OUTS = ["new", "given", "in-place", "overlapping"]


def outs(call):
    # The arrays of a list may be their own out, but may not overlap each other's.
    return OUTS[:3] if call == MANY else OUTS


@each_call
def test_small_sizes(comm, call):
    for i, length in enumerate([0, 1, 2, 7, 13, 16, 255, 1031]):
        check(comm, call, shape=(length,), root=i, out=OUTS[i % 3])


@each_call
def test_sizes_around_shrunk_chunks(small_chunk_comm, call):
    for i, length in enumerate([63, 64, 65, 129, 333]):
        check(small_chunk_comm, call, shape=(length,), root=i, out=OUTS[i % 3])


@each_call
def test_large_sizes(comm, call):
    check(comm, call, dtype="int32", shape=(9_001,), root=1, out="in-place")
    check(comm, call, dtype="int64", shape=(150_001 // comm.size,), root=-1)


@pytest.mark.slow
@each_call
def test_sizes_of_some_mebibytes(comm, call):
    blocks = comm.size if Case(call).collective.splits else 1
    for i, out in enumerate(OUTS[:3]):
        check(comm, call, dtype="int64", shape=((131_075 << i) // blocks,), root=i, out=out)


@each_call
def test_shapes(comm, call):
    shapes = [(0, 3), (3, 0), (1, 1), (3, 5), (2, 3, 4)]
    for i, shape in enumerate(shapes if Case(call).collective.uneven else [(), *shapes]):
        check(comm, call, shape=shape, root=i, out=OUTS[i % 3])


@pytest.mark.parametrize("call", [name for name, each in COLLECTIVES.items() if each.takes_axis])
def test_axes(comm, small_chunk_comm, call):
    for i, axis in enumerate([1, 2, -1, -3]):
        check(comm, call, shape=(3, 2, 5), axis=axis, root=i, out=OUTS[i])
        check(comm, call, shape=(1, 1, 9), axis=axis, root=i, out=OUTS[i - 1])
        check(small_chunk_comm, call, shape=(3, 5, 7), axis=axis, out=OUTS[i - 2], mode="once")
    check(comm, call, shape=(4, 0), axis=1)
    check(comm, call, shape=(4, 3), axis=1, layout="mixed", out="in-place")


@each_call
def test_layouts(comm, call):
    for i, layout in enumerate(LAYOUTS[1:]):
        check(comm, call, shape=(4, 6), layout=layout, root=i, out=OUTS[i % 3])
    for out in outs(call):
        check(comm, call, shape=(4, 6), layout="mixed", root=1, out=out)


@each_call
def test_in_place_and_overlapping(comm, small_chunk_comm, call):
    for root, out in enumerate(outs(call)[2:]):
        check(comm, call, shape=(5,), root=root, out=out)
        check(small_chunk_comm, call, shape=(150,), root=root + 1, out=out)
        check(comm, call, dtype="int64", shape=(40_001,), root=root, out=out, mode="once")


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex128", "str", "record"])
def test_moving_items_of_any_width(small_chunk_comm, dtype):
    moving = [call for call in WITH_ARRAYS if not Case(call).collective.reduces]
    for i, call in enumerate(moving):
        check(small_chunk_comm, call, dtype=dtype, shape=(41,), root=i, out=OUTS[i % 4])


def random_case(draw, memories):
    call = draw.choice(WITH_ARRAYS)
    collective = Case(call).collective
    op = draw.choice(list(REDUCTIONS))
    shape = tuple(draw.choice([1, 2, 3, 5, 8]) for _ in range(draw.randint(0, 2)))
    shape += (int(2 ** draw.uniform(0, 6)),)
    return call, {
        "dtype": str(draw.choice(REDUCTIONS[op] if collective.reduces else list(DTYPES))),
        "op": op,
        "shape": shape,
        "axis": draw.randrange(len(shape)) if collective.takes_axis else 0,
        "root": draw.randrange(5),
        "layout": draw.choice(["contiguous", "mixed", draw.choice(LAYOUTS)]),
        "out": draw.choice(outs(call)),
        "memory": draw.choice(memories),
    }


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_random_combinations(comm, small_chunk_comm, seed):
    draw = random.Random(f"{seed} {comm.size}")
    for _ in range(40):
        call, how = random_case(draw, ["private", "private", "shared", "shared-on-even-ranks"])
        check(draw.choice([comm, comm, small_chunk_comm]), call, **how)


@each_call
def test_slices_of_shared_arrays(comm, small_chunk_comm, call):
    for i, memory in enumerate(["shared", "shared-x", "shared-out", "shared-on-even-ranks"]):
        check(comm, call, dtype="int32", shape=(5_003,), root=i, memory=memory)
    check(comm, call, shape=(3,), memory="shared", out="in-place")
    check(comm, call, dtype="int64", shape=(9_001,), root=1, memory="shared", out="in-place")
    check(small_chunk_comm, call, shape=(150,), memory="shared", out=outs(call)[-1])
