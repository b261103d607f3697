"""The numeric contract: against the oracle, and against values worked out on paper."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest

from mpicoll.conformance import oracle
from mpicoll.dtypes import BFLOAT16, COMPLEXES, FLOATS, HALVES, INTEGERS, REDUCIBLE, REDUCTIONS
from tests.ranks.checks import REDUCING, REPEATS, assert_same, check, everyone, holding

two_ranks = pytest.mark.mpi(min_size=2)


def gives(comm, op, dtype, column, result):
    """Reducing `column[rank]` gives `result`, in short arrays and long, learnt or not."""
    for length in (1, 37):
        for _ in REPEATS:
            found = comm.allreduce(holding(comm, column, dtype, length), op)
            assert_same(found, np.full(length, np.array(result).astype(dtype)), f"{op} {column}")


def padded(comm, head, filler):
    return [*head, *[filler] * comm.size][: comm.size]


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_every_reduction(comm, dtype):
    ops = [op for op, defined in REDUCTIONS.items() if dtype in defined]
    for i, op in enumerate(ops):
        check(comm, "allreduce", dtype=str(dtype), op=op, shape=(531,))
        call, out = REDUCING[i % 3], ["in-place", "new"][i % 2]
        check(comm, call, dtype=str(dtype), op=op, shape=(3,), root=i, out=out)


@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_every_reduction_across_chunks(small_chunk_comm, dtype):
    ops = [op for op, defined in REDUCTIONS.items() if dtype in defined]
    for i, op in enumerate(ops):
        how = {"dtype": str(dtype), "op": op, "shape": (1100 // dtype.itemsize,), "mode": "once"}
        check(small_chunk_comm, REDUCING[i % 3], root=i, **how)
        check(small_chunk_comm, "allreduce", out="in-place", memory="shared", **how)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", REDUCIBLE, ids=str)
def test_every_reduction_of_large_arrays(comm, dtype):
    for i, op in enumerate(op for op, defined in REDUCTIONS.items() if dtype in defined):
        shape, memory = (300_007 // dtype.itemsize,), ["private", "shared"][i % 2]
        check(comm, "allreduce", dtype=str(dtype), op=op, shape=shape, memory=memory, mode="once")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_bit_pattern_of_the_half_types(comm, dtype):
    patterns = np.arange(1 << 16, dtype=np.uint16)
    inputs = [np.random.default_rng(r).permutation(patterns).view(dtype) for r in range(comm.size)]
    for op in ("sum", "prod", "max", "min", "avg"):
        assert_same(comm.allreduce(inputs[comm.rank], op), oracle.reduced(inputs, op), op)


def test_the_bits_do_not_depend_on_the_length(comm):
    inputs = everyone(comm, (200_000,))
    whole = oracle.reduced(inputs)
    for length in (1, 5, 100, 3_000, 40_000, 200_000):
        assert_same(comm.allreduce(inputs[comm.rank][:length]), whole[:length], length)


@pytest.mark.mpi(min_size=3)
def test_sums_pair_adjacent_ranks(comm):
    # From left to right, 4 ranks would give 1 and 5 ranks 4.
    gives(comm, "sum", "f4", [1e8, 1, -1e8, 1, 3], {3: 0, 4: 0, 5: 3}[comm.size])
    gives(comm, "sum", "f4", [1, 1e8, -1e8, 0, 0], 0)


@pytest.mark.mpi(min_size=3)
def test_half_types_are_summed_in_float32_and_rounded_once(comm):
    gives(comm, "sum", BFLOAT16, padded(comm, [256, 1, 1], 0), 258)
    gives(comm, "sum", "f2", padded(comm, [2048, 1, 1], 0), 2050)
    gives(comm, "sum", "f2", padded(comm, [65504, 65504, -65504], 0), 65504)


@two_ranks
def test_half_types_round_to_even(comm):
    gives(comm, "sum", BFLOAT16, padded(comm, [256, 1], 0), 256)
    gives(comm, "sum", BFLOAT16, padded(comm, [258, 1], 0), 260)
    gives(comm, "sum", "f2", padded(comm, [2050, 1], 0), 2052)
    gives(comm, "sum", "f2", padded(comm, [65504, 16], 0), np.inf)


def test_avg_divides_before_it_rounds(comm):
    gives(comm, "avg", "f2", [65504] * comm.size, 65504)
    gives(comm, "avg", "f8", padded(comm, [5], 0), 5 / comm.size)


@two_ranks
def test_integers_wrap(comm):
    gives(comm, "sum", "i1", padded(comm, [100, 100], 0), -56)
    gives(comm, "prod", "u1", padded(comm, [16, 17], 1), 16)
    gives(comm, "sum", "i8", padded(comm, [2**63 - 1, 1], 0), -(2**63))


@two_ranks
@pytest.mark.parametrize("dtype", INTEGERS[4:], ids=str)
def test_unsigned_integers_compare_as_unsigned(comm, dtype):
    most = np.iinfo(dtype).max
    gives(comm, "min", dtype, padded(comm, [most], 0), 0)
    gives(comm, "max", dtype, padded(comm, [most], 0), most)


@two_ranks
def test_bool_is_logical_and_its_bytes_stay_0_or_1(comm):
    for op, some in {"sum": True, "max": True, "prod": False, "min": False}.items():
        gives(comm, op, bool, padded(comm, [False], True), some)
        gives(comm, op, bool, [True] * comm.size, True)
    odd_bytes = np.full(37, 2 << comm.rank, np.uint8).view(bool)
    for op, result in {"sum": 1, "prod": 1, "band": 1, "bxor": comm.size % 2}.items():
        assert comm.allreduce(odd_bytes, op).view(np.uint8).tolist() == [result] * 37


@two_ranks
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_zeros_from_any_rank(comm, dtype):
    special = np.arange(comm.size) == comm.rank
    for op in ("sum", "prod", "max", "min", "avg"):
        x = np.where(special, -np.nan, comm.rank + 1.0).astype(dtype)
        assert_same(comm.allreduce(x, op), np.full(comm.size, np.nan, dtype), op)
    for op, zero in {"max": 0.0, "min": -0.0}.items():
        x = np.where(special, zero, -zero).astype(dtype)
        assert_same(comm.allreduce(x, op), np.full(comm.size, zero, dtype), op)
    gives(comm, "sum", dtype, [-0.0] * comm.size, -0.0)


@two_ranks
@pytest.mark.parametrize("dtype", COMPLEXES, ids=str)
def test_complex_products_are_not_fused(comm, dtype):
    # A fused multiply-add would keep the rounding error of a * a in the real part.
    a = 1 + np.finfo(dtype).eps * 3
    gives(comm, "prod", dtype, padded(comm, [complex(a, a)] * 2, 1), complex(0, a * a + a * a))


def test_undefined_reductions_are_type_errors(comm):
    for op, defined in REDUCTIONS.items():
        for dtype in {*REDUCIBLE} - {*defined}:
            with pytest.raises(TypeError, match=f"{op}.* not defined for {dtype}"):
                comm.allreduce(np.zeros(3, dtype), op)
    for dtype in ("U2", "M8[s]", "i4,i4"):
        with pytest.raises(TypeError, match="not defined"):
            comm.allreduce(np.zeros(3, dtype))


@contextmanager
def odd_arithmetic():
    """Flush subnormals to zero and round towards zero, as a fast-math library may leave things."""
    libm = ctypes.CDLL("libm.so.6")
    saved, odd = (ctypes.c_uint32 * 16)(), (ctypes.c_uint32 * 16)()
    libm.fegetenv(saved)
    odd[:] = saved
    word, bits = {"x86_64": (7, 0xE040), "aarch64": (0, 0x1C00000)}[platform.machine()]
    odd[word] |= bits
    libm.fesetenv(odd)
    try:
        yield
    finally:
        libm.fesetenv(saved)


@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEXES], ids=str)
def test_the_floating_point_environment_changes_nothing(comm, dtype):
    tiny = np.array([1e-38], np.float32)
    for op in (op for op, defined in REDUCTIONS.items() if dtype in defined):
        for seed, length in enumerate([200, 200, 200, 200, 20_000]):
            inputs = everyone(comm, (length,), dtype, seed)
            with odd_arithmetic():
                with np.errstate(all="raise"):
                    found = comm.allreduce(inputs[comm.rank], op)
                still_flushing = (tiny / 4).tobytes() == bytes(4)
            assert_same(found, oracle.reduced(inputs, op), op)
            assert still_flushing


def test_averaged_gradients_equal_those_of_the_whole_batch(comm):
    batch = np.random.default_rng(0).normal(size=(comm.size, 4, 3))
    weights = np.array([0.5, -1.0, 2.0])

    def gradient(rows):
        return rows.T @ (rows @ weights) / len(rows)

    averaged = comm.allreduce(gradient(batch[comm.rank]), "avg")
    np.testing.assert_allclose(averaged, gradient(batch.reshape(-1, 3)), rtol=1e-12)
