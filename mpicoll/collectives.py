"""One record for each collective. Checks, shape rules, gradients and tools all read these."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]
UNKNOWN = -1


def _whole(size: int) -> float:
    return 1.0


def _others(size: int) -> float:
    return (size - 1) / size


@dataclass(frozen=True, eq=False)
class Collective:
    """What a collective takes and gives."""

    name: str
    adjoint: str | None
    """The collective that carries the gradient (of a sum, where this one reduces)."""
    bus_factor: Callable[[int], float]
    """Bus bandwidth over algorithm bandwidth for a rank count, as in nccl-tests."""
    reduces: bool = False
    from_root: bool = False
    """Only the root has an input."""
    to_root: bool = False
    """Only the root has a result."""
    splits: bool = False
    """The input is cut into one block for each rank."""
    joins: bool = False
    """The result is one block from each rank."""
    uneven: bool = False
    """Blocks are rows of axis 0, and their counts may differ."""

    @property
    def rooted(self) -> bool:
        """Whether it takes `root`."""
        return self.from_root or self.to_root

    @property
    def takes_axis(self) -> bool:
        """Whether it takes `axis`."""
        return self.splits != self.joins and not self.uneven

    def check_axis(self, shape: Shape, axis: Any) -> int:
        """`axis` of an input of `shape`, counted from the front."""
        if self.splits and not shape:
            raise ValueError("a scalar or 0-d array cannot be split between ranks")
        axis = as_integer("axis", axis)
        ndim = max(len(shape), 1)
        if not -ndim <= axis < ndim:
            raise ValueError(f"axis {axis} is out of range for shape {shape}")
        return axis % ndim

    def result_shape(self, shape: Shape, size: int, axis: int = 0) -> Shape:
        """The result's shape on `size` ranks. -1 stands for an unknown length, in and out."""
        if not (self.splits or self.joins):
            return shape
        axis = self.check_axis(shape, axis)
        length = shape[axis] if shape else 1
        if self.uneven or length == UNKNOWN:
            length = UNKNOWN
        else:
            if self.splits and length % size:
                uneven = f"; {self.name}v takes uneven rows" if not self.reduces else ""
                raise ValueError(
                    f"axis {axis} of shape {shape} has length {length}, "
                    f"which is not divisible by {size} ranks{uneven}"
                )
            length = length * (size if self.joins else 1) // (size if self.splits else 1)
        return (*shape[:axis], length, *shape[axis + 1 :])


def as_integer(name: str, value: Any) -> int:
    """Argument `name` as an int."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def as_rank(name: str, value: Any, size: int) -> int:
    """Argument `name` as a rank of a ring of `size`."""
    rank = as_integer(name, value)
    if not 0 <= rank < size:
        raise ValueError(f"{name} {rank} is not a rank of this ring; expected 0 to {size - 1}")
    return rank


ALLREDUCE = Collective("allreduce", "allreduce", lambda n: 2 * _others(n), reduces=True)
REDUCE = Collective("reduce", "broadcast", _whole, reduces=True, to_root=True)
REDUCE_SCATTER = Collective("reduce_scatter", "allgather", _others, reduces=True, splits=True)
BROADCAST = Collective("broadcast", "reduce", _whole, from_root=True)
ALLGATHER = Collective("allgather", "reduce_scatter", _others, joins=True)
GATHER = Collective("gather", "scatter", _others, to_root=True, joins=True)
SCATTER = Collective("scatter", "gather", _others, from_root=True, splits=True)
ALLTOALL = Collective("alltoall", "alltoall", _others, splits=True, joins=True)
ALLGATHERV = Collective("allgatherv", None, _others, joins=True, uneven=True)
GATHERV = Collective("gatherv", "scatterv", _others, to_root=True, joins=True, uneven=True)
SCATTERV = Collective("scatterv", "gatherv", _others, from_root=True, splits=True, uneven=True)
ALLTOALLV = Collective("alltoallv", "alltoallv", _others, splits=True, joins=True, uneven=True)
BARRIER = Collective("barrier", None, lambda n: 0.0)

COLLECTIVES: dict[str, Collective] = {
    collective.name: collective
    for collective in (
        *(ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, GATHER, SCATTER, ALLTOALL),
        *(ALLGATHERV, GATHERV, SCATTERV, ALLTOALLV, BARRIER),
    )
}
