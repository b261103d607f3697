"""The oracle judges everything else, so it is held to values worked out on paper."""

import numpy as np
import pytest

from mpicoll.conformance import oracle
from mpicoll.conformance.inputs import values
from mpicoll.dtypes import BFLOAT16, FLOATS, INTEGERS, REDUCTIONS
from mpicoll.kernels.reference.numerics import fold

NAN = float("nan")


@pytest.mark.parametrize(
    ("op", "dtype", "column", "result"),
    [
        ("sum", "f4", [1e8, 1, -1e8, 1], 0),
        ("sum", "f4", [1e8, 1, -1e8, 1, 3], 3),
        ("sum", "f4", [1e8, 0, 0, 0, -1e8, 0, 1], 0),
        ("sum", BFLOAT16, [256, 1, 1], 258),
        ("sum", BFLOAT16, [256, 1], 256),
        ("avg", "f2", [65504, 65504], 65504),
        ("avg", "c8", [1 + 2j, 2 + 4j], 1.5 + 3j),
        ("sum", "i1", [100, 100], -56),
        ("min", "u8", [2**64 - 1, 0], 0),
        ("bxor", "u1", [12, 10, 1], 7),
        ("sum", bool, [True, True, False], True),
        ("prod", bool, [True, True, False], False),
        ("max", "f4", [1, -NAN, 3], NAN),
        ("min", "f4", [1, 3, NAN], NAN),
        ("max", "f8", [-0.0, 0.0, -0.0], 0.0),
        ("min", "f8", [0.0, -0.0, 0.0], -0.0),
        ("prod", "c16", [1 + 2j, 3 + 4j], -5 + 10j),
    ],
)
def test_reductions(op, dtype, column, result):
    found = oracle.reduced([np.array(each, dtype) for each in column], op)
    assert (found.dtype, found.tobytes()) == (np.dtype(dtype), np.array(result, dtype).tobytes())


@pytest.mark.parametrize(
    ("name", "options", "results"),
    [
        ("allreduce", {}, [[4, 6], [4, 6]]),
        ("reduce", {"root": 1, "op": "prod"}, [None, [3, 8]]),
        ("reduce_scatter", {}, [[4], [6]]),
        ("broadcast", {"root": 1}, [[3, 4], [3, 4]]),
        ("allgather", {}, [[1, 2, 3, 4], [1, 2, 3, 4]]),
        ("gather", {}, [[1, 2, 3, 4], None]),
        ("scatter", {"root": 1}, [[3], [4]]),
        ("alltoall", {}, [[1, 3], [2, 4]]),
        ("scatterv", {"counts": [0, 2]}, [[], [1, 2]]),
        ("alltoallv", {"counts": [[2, 0], [1, 1]]}, [[1, 2, 3], [4]]),
    ],
)
def test_collectives(name, options, results):
    found = oracle.results(name, [np.array([1, 2]), np.array([3, 4])], **options)
    assert [None if each is None else each.tolist() for each in found] == results


@pytest.mark.parametrize("op", REDUCTIONS)
def test_the_reference_folds_alike_on_more_ranks_than_tests_can_start(op):
    for dtype in REDUCTIONS[op]:
        inputs = [values((200,), dtype, rank) for rank in range(33)]
        for size in (6, 7, 8, 11, 16, 33):
            fold(inputs[:size], op, out := np.empty(200, dtype))
            assert out.tobytes() == oracle.reduced(inputs[:size], op).tobytes(), (dtype, size)


def test_inputs_depend_on_rank_and_seed_alone():
    def made(rank, seed):
        return values((50,), "f4", rank, seed).tobytes()

    assert made(1, 2) == made(1, 2)
    assert len({made(1, 2), made(2, 1), made(1, 3), made(0, 2)}) == 4


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_inputs_hold_the_edge_values(dtype):
    x = values((2000,), dtype, 0)
    bits, wide = x.view(f"u{dtype.itemsize}"), x.astype(np.float64)
    assert np.isnan(wide).any() and np.inf in wide and -np.inf in wide
    assert {0, 1, 1 << 8 * dtype.itemsize - 1} <= set(bits.tolist())  # 0, least subnormal, -0


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_inputs_hold_the_limits(dtype):
    x = values((500,), dtype, 0)
    assert (x.min(), x.max()) == (np.iinfo(dtype).min, np.iinfo(dtype).max)
