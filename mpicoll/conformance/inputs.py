"""Seeded arrays in which each rank and element has its own value, with edge values mixed in."""

from functools import cache
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from ..collectives import Shape
from ..dtypes import COMPLEXES, FLOATS, INTEGERS, DType, native

_PERIOD = 13
"""Kinds of value repeat by position, so that edge values meet each other across ranks."""


def values(shape: Shape, dtype: Any, rank: int, seed: int = 0, *, edges: bool = True) -> np.ndarray:
    """The input of `rank`, which any process can make again.

    With `edges`, floats include NaN, infinities, both zeros, subnormals, the largest values and
    sums that cancel, and integers their limits. Dtypes that cannot be reduced get random bytes.
    """
    dtype, count = native(np.dtype(dtype)), prod(shape)
    random = np.random.default_rng([seed, rank])
    flat: np.ndarray
    if dtype in FLOATS:
        flat = _floats(random, count, dtype, seed, edges)
    elif dtype in COMPLEXES:
        flat = np.empty(count, dtype)
        flat.real, flat.imag = (_floats(random, count, flat.real.dtype, seed, edges) for _ in "ri")
    elif dtype.kind == "b":
        # Mostly true and mostly false in turn, or AND and OR over many ranks would be constant.
        flat = random.random(count) < np.resize(np.roll([0.15, 0.85, 0.5], seed), count)
    elif dtype.kind == "U":
        letters = random.integers(ord("a"), ord("z"), count * dtype.itemsize // 4, np.uint32)
        flat = letters.view(dtype)
    else:
        flat = np.ndarray(count, dtype, bytearray(random.bytes(count * dtype.itemsize)))
        if edges and dtype in INTEGERS:
            _scatter(random, flat, _integer_edges(dtype), seed, every=4)
    return flat.reshape(shape)


def _floats(
    random: np.random.Generator, count: int, dtype: DType, seed: int, edges: bool
) -> np.ndarray:
    # Full mantissas of unlike size, so that each order of summing rounds in its own way.
    flat = np.ldexp(random.uniform(-2, 2, count), random.integers(-3, 4, count)).astype(dtype)
    if edges:
        for place, choices in enumerate(_float_edges(dtype)):
            _scatter(random, flat, choices, seed + 2 * place, every=_PERIOD)
    return flat


def _scatter(
    random: np.random.Generator, flat: np.ndarray, choices: np.ndarray, start: int, every: int
) -> None:
    places = flat[start % every :: every]
    places[:] = choices[random.integers(len(choices), size=len(places))]


@cache
def _integer_edges(dtype: DType) -> np.ndarray:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [low, low + 1, 0, 1, high // 2, high // 2 + 1, high - 1, high, -1 if low else 2], dtype
    )


@cache
def _float_edges(dtype: DType) -> list[np.ndarray]:
    info = ml_dtypes.finfo(dtype)
    largest, normal, least = float(info.max), float(info.tiny), float(info.smallest_subnormal)
    absorbing = 4 / float(info.eps)
    kinds = [
        [np.nan, -np.nan, 1.5, -2.5, 3.5, 0.0],
        [np.inf, -np.inf, largest, -largest, 1.0, 0.0],
        [0.0, -0.0],
        [least, -least, 3 * least, normal - least, normal, -normal],
        [absorbing, -absorbing, 1.0, 1 + float(info.eps), least],
    ]
    return [np.array(kind).astype(dtype) for kind in kinds]
