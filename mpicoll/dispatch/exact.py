"""exact_sum and exact_dot: each rank sums into long integers, and those are reduced and rounded."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from .. import arrays, dtypes
from ..arrays import ARRAY, NUMPY_SCALAR, Operand
from ..collectives import ALLREDUCE, Collective
from ..kernels.reference.numerics import combine, standard_arithmetic
from ..kernels.summation import TOTAL_WORDS, Summation
from .arguments import check_out
from .composites import Runner, Steps, delivered, on_host, step

_DOUBLE, _SINGLE, _WORD = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int64)
_LEAST_EXPONENT = -1074
_CHUNK = 1 << 15
"""Elements that are converted at once, so that they stay in the cache."""
_BATCH = 1024
"""Results whose totals are held at once."""


@lru_cache(maxsize=256)
def _step_for(dtype: dtypes.DType, shape: tuple[int, ...]) -> Collective:
    """The ranks agree on the results' dtype and shape through its name."""
    return step(ALLREDUCE, f"exact_sum for {dtype} {shape}")


def _limits(dtype: dtypes.DType) -> tuple[int, int]:
    """The bits that a value keeps, and the place of the least."""
    real = ml_dtypes.finfo(dtype)
    return real.nmant + 1, real.minexp - real.nmant - _LEAST_EXPONENT


_PLAIN = {dtype: (_step_for(dtype, ()), *_limits(dtype)) for dtype in (_DOUBLE, _SINGLE)}


def sum_plainly(kernels: Summation, run: Callable[..., Any], factors: Any) -> Any:
    """`exact_sum` for the usual contiguous arrays, which take one step. None for any others."""
    x, y = factors[0], factors[1] if len(factors) > 1 else None
    for each in factors:
        if type(each) is not np.ndarray or each.dtype != x.dtype or not each.flags.c_contiguous:
            return None
    if (plan := _PLAIN.get(x.dtype)) is None or (y is not None and y.shape != x.shape):
        return None
    if x.dtype == _DOUBLE:
        return _in_one_step(kernels, run, x, y, plan)[0]
    if x.size > _CHUNK:
        return None
    with standard_arithmetic():
        terms = np.asarray(x if y is None else x * y, _DOUBLE)
        return _in_one_step(kernels, run, terms, None, plan).astype(x.dtype)[0]


def _in_one_step(kernels: Summation, run: Callable[..., Any], x: Any, y: Any, plan: Any) -> Any:
    (collective, *limits), total, result = plan, np.zeros((1, TOTAL_WORDS), _WORD), np.empty(1)
    kernels.accumulate(total, x, y, 1, x.size)
    kernels.conclude(run(collective, total, total, "sum"), result, 1, *limits)
    return result


def exact_sum(engine: Runner, kernels: Summation, factors: Any, axis: Any, out: Any) -> Any:
    """Of `factors[0]`, or of the product of the two."""
    with Steps(engine, "exact_sum" if len(factors) == 1 else "exact_dot") as steps:
        source, target, tables, shape = steps.locally(_check, factors, axis, out)
        dtype = tables[0].dtype
        real, parts = ml_dtypes.finfo(dtype), 2 if dtype.kind == "c" else 1
        sums, collective = np.empty((len(tables[0]), parts)), _step_for(dtype, shape)
        # With no results there is still one step, in which the ranks agree.
        for start in range(0, max(len(sums), 1), _BATCH):
            batch = [each[start : start + _BATCH] for each in tables]
            totals = steps.locally(_totals, kernels, batch, parts)
            engine.run(collective, totals, totals, "sum")
            kernels.conclude(totals, sums[start : start + _BATCH], len(totals), *_limits(dtype))
    with standard_arithmetic():
        result = sums.astype(real.dtype).view(dtype).reshape(shape)
    if source.form == ARRAY:
        source = source._replace(form=NUMPY_SCALAR)
    return delivered(result, source, target, out)


def _check(factors: Any, axis: Any, out: Any) -> tuple[Operand, Any, list[np.ndarray], Any]:
    """The operands, each factor with a row for each result, and the shape of the results."""
    sources = [arrays.adopt(value, role) for value, role in zip(factors, "xy", strict=False)]
    for source, role in zip(sources, "xy", strict=False):
        arrays.check_arithmetic(source, role)
    x, *others = values = list(map(on_host, sources))
    if x.dtype not in (*dtypes.FLOATS, *dtypes.COMPLEXES):
        raise TypeError(f"x must be of floats or complex numbers of up to 64 bits, got {x.dtype}")
    for y in others:
        if (y.dtype, y.shape) != (x.dtype, x.shape):
            raise ValueError(f"y is {y.dtype} {y.shape}, but x is {x.dtype} {x.shape}")
    shape, length = (), x.size
    if axis is not None:
        values = [np.moveaxis(each, ALLREDUCE.check_axis(x.shape, axis), -1) for each in values]
        shape, length = values[0].shape[:-1], values[0].shape[-1]
    target = None if out is None else arrays.adopt_out(out)
    check_out(target, x.dtype, shape)
    return sources[0], target, [each.reshape(prod(shape), length) for each in values], shape


def _totals(kernels: Summation, tables: list[np.ndarray], parts: int) -> np.ndarray:
    totals = np.zeros((len(tables[0]) * parts, TOTAL_WORDS), _WORD)
    for x, y in _chunks(tables) if len(totals) else ():
        kernels.accumulate(totals, x, y, *x.shape)
    return totals


def _chunks(tables: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Some columns at a time, as doubles. A complex row becomes two."""
    width = max(_CHUNK // len(tables[0]), 64)
    with standard_arithmetic():
        for start in range(0, tables[0].shape[1], width):
            x, *y = (each[:, start : start + width] for each in tables)
            if y and x.dtype != _DOUBLE:
                wide = dtypes.accumulator(x.dtype)
                x = combine(x.astype(wide), y.pop().astype(wide), "prod").astype(x.dtype)
            if x.dtype.kind == "c":
                x = np.stack([x.real, x.imag], 1).reshape(2 * len(x), -1)
            yield np.ascontiguousarray(x, _DOUBLE), np.ascontiguousarray(y[0]) if y else None
