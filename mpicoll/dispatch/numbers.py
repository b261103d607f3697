"""Python's own numbers in collectives. They add as in Python, and take the others' type."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from .. import dtypes, reductions
from .requests import Request

_LARGEST = (1 << 63) - 1
_ON_INTS: dict[str, Any] = {"sum": operator.add, "prod": operator.mul, "max": max, "min": min}
_ON_INTS |= {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
COMPUTED_AS: dict[Any, type] = {(bool, "sum"): int, (bool, "avg"): float, (int, "avg"): float}
"""The usual cases of `as_operand`, such as counting."""


def as_operand(number: Any, reduction: str | None) -> Any:
    """`number` in the type that Python would compute in."""
    if reduction == "avg" and isinstance(number, int):
        return float(number)
    if isinstance(number, bool):
        return int(number) if reduction in ("sum", "prod") else number
    # A subclass, such as an enum, may not be known to the other ranks.
    kind: Any = next(kind for kind in (int, float, complex) if isinstance(number, kind))
    return kind(number)


def largest(reduction: str, size: int) -> int:
    """The int up to which no reduction of `size` of them leaves int64."""
    return {"sum": _LARGEST // size, "prod": 1 << 62 // size}.get(reduction, _LARGEST)


def fits(number: Any, reduction: str, size: int) -> bool:
    return not isinstance(number, int) or abs(number) <= largest(reduction, size)


def promoted(requests: Sequence[Request]) -> Sequence[Request]:
    """Where all ranks have scalars, Python's numbers take the dtype that NumPy would give them."""
    if any(each.number is not None for each in requests) and all(
        each.shape == () and not each.told_form for each in requests
    ):
        kinds = [dtypes.decode(r.dtype or "") if r.number is None else r.number for r in requests]
        with suppress(TypeError):
            weak = (0 if isinstance(k, int) and not isinstance(k, bool) else k for k in kinds)
            dtype = dtypes.encode(np.result_type(*weak))
            return [r if r.number is None else r._replace(dtype=dtype) for r in requests]
    return requests


def on_objects(reduction: str) -> Any:
    if reduction not in _ON_INTS:
        raise ValueError(f"op {reduction!r} is not defined for objects")
    return _ON_INTS[reduction]


def reduced(numbers: Sequence[int], reduction: str) -> int:
    return reduce(_ON_INTS[reduction], numbers)


def identity(reduction: str) -> int | None:
    value = reductions.identity(reduction, np.dtype(np.int64))
    return None if value is None else int(value)
