"""The reductions: their names, the dtypes that they take, and their order."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import dtypes
from .dtypes import REDUCTIONS, DType, ReductionName

Reduction = ReductionName | Callable[[Any, Any], Any]
"""A name, or a function. mpi4py's operators are functions too."""


def name_of(op: object) -> ReductionName:
    """The canonical name of `op`, which may be one of mpi4py's operators."""
    if (MPI := sys.modules.get("mpi4py.MPI")) is not None and isinstance(op, MPI.Op):
        known = (name for name in REDUCTIONS if op == getattr(MPI, name.upper(), None))
        if (name := next(known, None)) is None:
            raise ValueError(
                "of MPI's operators, op takes SUM, PROD, MAX, MIN, BAND, BOR and BXOR; for the "
                "others pass a function such as np.logical_and, or use minloc or maxloc"
            )
        return name
    return dtypes.name_reduction(op)


def identity(reduction: str, dtype: DType) -> np.ndarray | None:
    """What a reduction of no operands gives, if it has such a value."""
    value = {"sum": 0, "prod": 1, "band": -1, "bor": 0, "bxor": 0}.get(reduction)
    return None if value is None else np.array(value).astype(dtype)


def in_pairs(combine: Callable[[Any, Any], Any], level: list[Any]) -> Any:
    """Reduce `level` in the pairwise order."""
    while len(level) > 2:
        level = [*map(combine, level[::2], level[1::2]), *level[len(level) & ~1 :]]
    return combine(*level) if len(level) == 2 else level[0]


def is_function(op: object) -> bool:
    MPI = sys.modules.get("mpi4py.MPI")
    return callable(op) and not (MPI is not None and isinstance(op, MPI.Op))
