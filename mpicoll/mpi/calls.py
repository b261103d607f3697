"""The table of mpi4py's collectives."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from types import ModuleType
from typing import Any

from mpi4py import MPI

from . import arrays, objects


@dataclass(frozen=True, slots=True)
class Method:
    """A blocking collective of `MPI.Intracomm`."""

    name: str
    prepare: Callable[..., arrays.Prepared]
    """Takes this rank's place, and then the method's arguments."""
    on_mpi: Callable[..., Any]
    parameters: tuple[str, ...]
    is_on_arrays: bool
    root_at: int | None
    op_at: int | None
    """Their places among the parameters."""
    number: int = field(default_factory=count().__next__)

    @property
    def nonblocking(self) -> str:
        return f"I{self.name.lower()}"


def _methods(module: ModuleType, names: str) -> dict[str, Method]:
    found = {}
    for name in names.split():
        prepare = getattr(module, name.lower())
        parameters = tuple(inspect.signature(prepare).parameters)[1:]
        places = (parameters.index(each) if each in parameters else None for each in ("root", "op"))
        on_mpi, (root_at, op_at) = getattr(MPI.Intracomm, name), places
        found[name] = Method(name, prepare, on_mpi, parameters, module is arrays, root_at, op_at)
    return found


ON_ARRAYS = _methods(
    arrays,
    """Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv
    Alltoallw Reduce Allreduce Reduce_scatter_block Reduce_scatter Scan Exscan""",
)
ON_OBJECTS = _methods(
    objects, "bcast gather scatter allgather alltoall reduce allreduce scan exscan"
)
NONBLOCKING = {
    name: replace(each, name=each.nonblocking, on_mpi=getattr(MPI.Intracomm, each.nonblocking))
    for name, each in ON_ARRAYS.items()
}
"""By the name of the blocking form."""
