"""exact_sum and exact_dot, against sums of fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import mpicoll
from mpicoll.conformance.layouts import LAYOUTS, laid_out
from mpicoll.dtypes import COMPLEXES, FLOATS
from tests.ranks.checks import assert_same


def nearest(values, dtype):
    """The sum of finite reals, rounded once to `dtype`."""
    total, info = sum(map(Fraction, values.astype(float).ravel().tolist())), ml_dtypes.finfo(dtype)
    exponent = int(abs(total) * 2**1074).bit_length() - 1075
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(total / unit) * unit
    is_finite = abs(rounded) <= Fraction(float(info.max))
    return np.array(float(rounded) if is_finite else np.inf * (1 if total > 0 else -1)).astype(
        dtype
    )


def serial(values):
    if values.dtype.kind != "c":
        return nearest(values, values.dtype)
    parts = [nearest(part, part.dtype) for part in (values.real, values.imag)]
    return np.stack(parts).view(values.dtype).reshape(())


def draw(kind, dtype, shape, seed=0):
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    low, high = {
        "ordinary": (0, 1),
        "wide": (info.minexp - info.nmant, info.maxexp - 14),
        "subnormal": (info.minexp - info.nmant, info.minexp + 1),
        "huge": (info.maxexp - 3, info.maxexp - 2),
    }[kind]
    size = (*shape, 2 if np.dtype(dtype).kind == "c" else 1)
    reals = np.ldexp(rng.uniform(-2, 2, size), rng.integers(low, high, size))
    return reals.astype(info.dtype).view(dtype).reshape(shape)


def share(comm, values, seed, axis=0):
    """This rank's part. Some ranks get none."""
    cuts = np.sort(np.random.default_rng(seed).integers(0, 4, comm.size - 1)) * values.shape[axis]
    return np.split(values, cuts // 3, axis)[comm.rank]


@pytest.mark.parametrize("dtype", [*FLOATS, *COMPLEXES], ids=str)
@pytest.mark.parametrize("kind", ["ordinary", "wide", "subnormal", "huge"])
def test_the_sum_is_rounded_once(comm, dtype, kind):
    for seed, length in enumerate([0, 1, 33, 2500]):
        values = draw(kind, dtype, (length,), seed)
        found = comm.exact_sum(share(comm, values, seed))
        assert isinstance(found, np.generic)
        assert_same(np.asarray(found), serial(values), length)
        # All but one value cancel, however far the partial sums stray.
        cancelling = np.concatenate([np.sort(values.real), -values.real, values.real[:1]])
        assert comm.exact_sum(share(comm, cancelling, seed)) == values.real[:1].sum()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ties_and_special_values(comm, dtype):
    info = ml_dtypes.finfo(dtype)
    half, tiny, most = float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)
    for values, result in [
        ([1, half], 1),
        ([1, half, tiny], 1 + 2 * half),
        ([1, 3 * half], 1 + 4 * half),
        ([-1, -3 * half, tiny], -1 - 2 * half),
        ([2, -half], 2),
        ([most, most, -most], most),
        ([-most, -most], -np.inf),
        ([np.inf, -most], np.inf),
        ([np.inf, -np.inf], np.nan),
        ([-np.nan, 1], np.nan),
        ([-0.0, 1, -1], 0.0),
    ]:
        for zeros in (0, 100):
            padded = np.array([*values, *[0] * zeros]).astype(dtype)
            found = comm.exact_sum(padded[comm.rank :: comm.size].copy())
            assert_same(np.asarray(found), np.array(result).astype(dtype), values)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "c16"])
def test_a_dot_product_is_the_sum_of_the_rounded_products(comm, dtype):
    x, y = (draw("ordinary", dtype, (1100,), seed) for seed in range(2))
    products = x * y
    if x.dtype.kind == "c":
        products.real = x.real * y.real - x.imag * y.imag
        products.imag = x.real * y.imag + x.imag * y.real
    for layout in LAYOUTS:
        found = comm.exact_dot(laid_out(share(comm, x, 1), layout), share(comm, y, 1))
        assert_same(np.asarray(found), serial(products), layout)


@pytest.mark.parametrize("dtype", ["f8", "c8"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((70, 3), 0), ((2, 40, 3), -2), ((1030, 3), 1), ((5, 0), 0)]
)
def test_along_an_axis(comm, dtype, shape, axis):
    values = draw("wide", dtype, shape)
    rows = np.moveaxis(values, axis, -1)
    result = np.array([serial(row) for row in rows.reshape(-1, shape[axis])], dtype)
    out = np.zeros(rows.shape[:-1], dtype)
    assert comm.exact_sum(share(comm, values, 2, axis), axis, out=out, async_op=True).wait() is out
    assert_same(out, result.reshape(out.shape))


def test_other_kinds_of_array(comm):
    torch = pytest.importorskip("torch")
    found = comm.exact_sum(torch.full((3,), 0.5, dtype=torch.bfloat16))
    assert (found.dtype, found.shape, float(found)) == (torch.bfloat16, (), 1.5 * comm.size)
    assert type(comm.exact_sum(0.1)) is float


def test_bad_arguments(comm):
    with pytest.raises(TypeError, match="floats"):
        comm.exact_sum(np.arange(3))
    with pytest.raises(ValueError, match=r"y is float64 \(2,\)"):
        comm.exact_dot(np.ones(3), np.ones(2))
    with pytest.raises(TypeError, match="y must be an array"):
        comm.exact_dot(np.ones(3), None)
    if comm.size > 1:
        with pytest.raises(mpicoll.MismatchError, match="float32"):
            comm.exact_sum(np.ones(3, "f4" if comm.rank else "f8"))
    assert comm.exact_sum(np.ones(3)) == 3 * comm.size
