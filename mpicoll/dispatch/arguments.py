"""A collective's arguments: as they were given, by value, and viewed as arrays."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, reductions
from ..arrays import CPU, Operand
from ..collectives import Collective, Shape
from ..dtypes import DType, native
from . import numbers


class Arguments(NamedTuple):
    """What every collective's method passes on, in this order."""

    collective: Collective
    x: Any = None
    out: Any = None
    op: Any = None
    root: Any = None
    axis: Any = None
    concat_axis: Any = None
    like: Any = None
    counts: Any = None
    return_counts: bool = False
    expected: list[int] | None = None
    """The counts that `return_counts` must give, where the caller knows them."""

    def by_value(self) -> "Arguments":
        """With options that cannot change any more. Bad ones stay, for the check to refuse."""
        collective, x, out, op, root, axis, concat_axis, like, counts = self[:9]
        if root is axis is counts is None:
            return self
        root, axis, concat_axis = map(as_index, (root, axis, concat_axis))
        counts = None if counts is None else _as_counts(counts)
        return Arguments(collective, x, out, op, root, axis, concat_axis, like, counts, *self[9:])


class Operands:
    """The array arguments, viewed. Making it raises if one of them is bad."""

    def __init__(self, given: Arguments, rank: int, size: int) -> None:
        collective, x, out = given[:3]
        self.number = None
        """`x`, if it is one of Python's numbers."""
        self.fits = True
        """Whether `source` has the value of `x`, and its reduction cannot overflow."""
        if isinstance(x, int | float | complex) and not isinstance(x, np.generic):
            reduction = reductions.name_of(given.op) if collective.reduces else None
            self.number = x = numbers.as_operand(x, reduction)
            self.fits = reduction is None or numbers.fits(x, reduction, size)
        self.source = source = None if x is None else arrays.adopt(x if self.fits else 0)
        is_unwanted = out is None or (collective.to_root and given.root != rank)
        self.target = None if is_unwanted else arrays.adopt_out(out, source if out is x else None)
        self.model = source if given.like is None else arrays.adopt(given.like, "like")
        if collective.reduces:
            arrays.check_arithmetic(source, "x")
            arrays.check_arithmetic(self.target, "out")
        self.units = tuple(each.unit for each in (source, self.target) if each and each.unit)
        place = self.target or self.model
        self.device = None if place is None else place.device
        self.ordinal = None if place is None else place.memory.ordinal
        if source is not None and (source.device, source.memory.ordinal) != self.place:
            self._refuse_two_places(source)

    @property
    def place(self) -> tuple[str | None, int | None]:
        return self.device, self.ordinal

    def _refuse_two_places(self, source: Operand) -> None:
        if source.device != self.device:
            role = "like" if self.target is None else "out"
            raise ValueError(f"{role} is on {self.device}, but x is on {source.device}")
        if source.device != CPU:
            raise ValueError(
                f"x is on {source.device}:{source.memory.ordinal}, "
                f"but the result is to be on {self.device}:{self.ordinal}"
            )


def check_out(
    target: Operand | None, dtype: DType, shape: Shape | None, device: str | None = None
) -> None:
    """Refuse an `out` that does not fit the result. A rank without one has None for `shape`."""
    if target is None or shape is None:
        return
    if native(target.data.dtype) != dtype:
        raise TypeError(f"out has dtype {target.data.dtype}, but the result has dtype {dtype}")
    if target.data.shape != shape:
        raise ValueError(f"out has shape {target.data.shape}, but the result has shape {shape}")
    if device not in (None, target.device):
        raise ValueError(f"out is on {target.device}, but x is on {device}")


def as_index(value: Any) -> Any:
    if value is not None and type(value) is not int:
        with suppress(TypeError):
            return operator.index(value)
    return value


def _as_counts(counts: Any) -> Any:
    counts = counts.tolist() if hasattr(counts, "tolist") else counts
    return tuple(map(as_index, counts)) if isinstance(counts, Sequence) else counts
