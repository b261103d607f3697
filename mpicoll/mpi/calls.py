"""The table of mpi4py's collectives."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from mpi4py import MPI

from . import arrays
from .buffers import BYTE


@dataclass(frozen=True, slots=True)
class Method:
    """A blocking collective of `MPI.Intracomm`."""

    name: str
    prepare: Callable[..., arrays.Prepared]
    """Takes this rank's place, and then the method's arguments."""
    on_mpi: Callable[..., Any]
    parameters: tuple[str, ...]
    root_at: int | None
    op_at: int | None
    """Their places among the parameters."""
    number: int = field(default_factory=count().__next__)

    @property
    def nonblocking(self) -> str:
        return f"I{self.name.lower()}"


def _method(name: str, prepare: Callable[..., Any], parameters: Iterable[str]) -> Method:
    names = tuple(parameters)
    root_at, op_at = (names.index(each) if each in names else None for each in ("root", "op"))
    return Method(name, prepare, getattr(MPI.Intracomm, name), names, root_at, op_at)


def _on_arrays(name: str) -> Method:
    prepare = getattr(arrays, name.lower())
    return _method(name, prepare, list(inspect.signature(prepare).parameters)[1:])


def _on_objects(name: str, *options: str) -> Method:
    """`objects` runs these by itself, so all that there is to prepare is their description."""
    return _method(name, lambda *_: (None, BYTE, None, None), ("obj", *options))


_UPPER_CASE = """Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall
    Alltoallv Alltoallw Reduce Allreduce Reduce_scatter_block Reduce_scatter Scan Exscan"""
_LOWER_CASE = """bcast root, gather root, scatter root, allgather, alltoall, reduce op root,
    allreduce op, scan op, exscan op"""

ON_ARRAYS = {each.name: each for each in map(_on_arrays, _UPPER_CASE.split())}
ON_OBJECTS = {words[0]: _on_objects(*words) for words in map(str.split, _LOWER_CASE.split(","))}
NONBLOCKING = {
    name: replace(each, name=each.nonblocking, on_mpi=getattr(MPI.Intracomm, each.nonblocking))
    for name, each in ON_ARRAYS.items()
}
"""By the name of the blocking form."""
