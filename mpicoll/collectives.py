"""One record for each collective. Checks, routes, gradients and tools all read these."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
UNKNOWN = -1


class Everyone(NamedTuple):
    """All ranks' arguments of one call, from which a record works out the results serially."""

    inputs: Sequence[Any]
    reduce: Callable[[Sequence[Any]], Any]
    root: int
    axis: int
    concat_axis: int
    counts: Any
    """For alltoallv, each rank's."""

    def everywhere(self, result: Any) -> list[Any]:
        return [result] * len(self.inputs)

    def at_root(self, result: Any) -> list[Any]:
        return [result if rank == self.root else None for rank in range(len(self.inputs))]

    def split(self, x: Any, counts: Any) -> list[Any]:
        cuts: Any = len(self.inputs) if counts is None else np.cumsum(counts)[:-1]
        return np.array_split(x, cuts, self.axis)

    def joined(self, blocks: Sequence[Any], axis: int) -> Any:
        return np.concatenate([np.atleast_1d(each) for each in blocks], axis, dtype=blocks[0].dtype)

    def prefixes(self, first: int = 0) -> list[Any]:
        return [self.reduce(self.inputs[: rank + first]) for rank in range(len(self.inputs))]

    def transposed(self) -> list[Any]:
        pairs = zip(self.inputs, self.counts or self.everywhere(None), strict=True)
        columns = zip(*(self.split(x, counts) for x, counts in pairs), strict=True)
        return [self.joined(blocks, self.concat_axis) for blocks in columns]


@dataclass(frozen=True, eq=False)
class Collective:
    """What a collective takes and gives."""

    name: str
    adjoint: str | None
    """The collective that carries the gradient (of a sum, where this one reduces)."""
    bus_factor: Callable[[int], float]
    """Bus bandwidth over algorithm bandwidth for a rank count, as in nccl-tests."""
    expected: Callable[[Everyone], list[Any]] = lambda call: call.everywhere(None)
    """Each rank's result, or None where it gets none."""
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
    """The blocks may differ in their length along the axis."""
    prefix: int | None = None
    """If set, rank r gets the inputs of the first r + `prefix` ranks only."""
    runs_as: "Collective | None" = None
    """For a step of another public call, which it is named after: what a backend is to run."""
    private: bool = False
    """Whether its arrays are mpicoll's own, and so no plug-in's business."""

    @property
    def rooted(self) -> bool:
        """Whether it takes `root`."""
        return self.from_root or self.to_root

    @property
    def takes_axis(self) -> bool:
        """Whether it takes `axis`."""
        return self.splits != self.joins

    def sources(self, rank: int, size: int, root: int) -> range:
        """The ranks whose inputs go into the result of `rank`."""
        if self.prefix is not None:
            return range(rank + self.prefix)
        if self.to_root and rank != root:
            return range(0)
        return range(root, root + 1) if self.from_root else range(size)

    def destinations(self, rank: int, size: int, root: int) -> range:
        """The ranks whose results the input of `rank` goes into."""
        if self.prefix is not None:
            return range(rank + 1 - self.prefix, size)
        if self.from_root and rank != root:
            return range(0)
        return range(root, root + 1) if self.to_root else range(size)

    def step_of(self, name: str, **changes: Any) -> "Collective":
        """This collective as a step of public call `name`. It meets no other call."""
        return replace(self, name=name, runs_as=self, **changes)

    def check_axis(self, shape: Shape, axis: Any) -> int:
        """`axis` of an input of `shape`, counted from the front."""
        if self.splits and not shape:
            raise ValueError("a scalar or 0-d array cannot be split between ranks")
        axis = as_integer("axis", axis)
        ndim = max(len(shape), 1)
        if not -ndim <= axis < ndim:
            raise ValueError(f"axis {axis} is out of range for shape {shape}")
        return axis % ndim

    def result_shape(
        self, shape: Shape, size: int, axis: int = 0, concat_axis: int | None = None
    ) -> Shape:
        """The result's shape on `size` ranks. -1 stands for an unknown length, in and out."""
        if not (self.splits or self.joins):
            return shape
        lengths, axis = list(shape or (1,)), self.check_axis(shape, axis)
        if self.splits:
            if self.uneven or lengths[axis] == UNKNOWN:
                lengths[axis] = UNKNOWN
            elif lengths[axis] % size:
                raise ValueError(
                    f"axis {axis} of shape {shape} has length {lengths[axis]}, "
                    f"which is not divisible by {size} ranks; {self.name}v takes uneven rows"
                )
            else:
                lengths[axis] //= size
        if self.joins:
            axis = axis if concat_axis is None else self.check_axis(shape, concat_axis)
            is_known = not self.uneven and lengths[axis] != UNKNOWN
            lengths[axis] = lengths[axis] * size if is_known else UNKNOWN
        return tuple(lengths)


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


def _whole(size: int) -> float:
    return 1.0


def _others(size: int) -> float:
    return (size - 1) / size


COLLECTIVES: dict[str, Collective] = {}


def _declare(*fields: Any, **flags: Any) -> Collective:
    return COLLECTIVES.setdefault(fields[0], Collective(*fields, **flags))


def _uneven(even: Collective, adjoint: str | None) -> Collective:
    name = f"{even.name}v"
    return COLLECTIVES.setdefault(name, replace(even, name=name, adjoint=adjoint, uneven=True))


ALLREDUCE = _declare(
    *("allreduce", "allreduce", lambda size: 2 * _others(size)),
    lambda call: call.everywhere(call.reduce(call.inputs)),
    reduces=True,
)
REDUCE = _declare(
    *("reduce", "broadcast", _whole),
    lambda call: call.at_root(call.reduce(call.inputs)),
    reduces=True,
    to_root=True,
)
REDUCE_SCATTER = _declare(
    *("reduce_scatter", "allgather", _others),
    lambda call: call.split(call.reduce(call.inputs), call.counts),
    reduces=True,
    splits=True,
)
BROADCAST = _declare(
    *("broadcast", "reduce", _whole),
    lambda call: call.everywhere(call.inputs[call.root]),
    from_root=True,
)
ALLGATHER = _declare(
    *("allgather", "reduce_scatter", _others),
    lambda call: call.everywhere(call.joined(call.inputs, call.axis)),
    joins=True,
)
GATHER = _declare(
    *("gather", "scatter", _others),
    lambda call: call.at_root(call.joined(call.inputs, call.axis)),
    to_root=True,
    joins=True,
)
SCATTER = _declare(
    *("scatter", "gather", _others),
    lambda call: call.split(call.inputs[call.root], call.counts),
    from_root=True,
    splits=True,
)
ALLTOALL = _declare("alltoall", "alltoall", _others, Everyone.transposed, splits=True, joins=True)
ALLGATHERV = _uneven(ALLGATHER, "reduce_scatterv")
GATHERV = _uneven(GATHER, "scatterv")
SCATTERV = _uneven(SCATTER, "gatherv")
ALLTOALLV = _uneven(ALLTOALL, "alltoallv")
REDUCE_SCATTERV = _uneven(REDUCE_SCATTER, "allgatherv")
SCAN = _declare("scan", "scan", _whole, partial(Everyone.prefixes, first=1), reduces=True, prefix=1)
EXSCAN = _declare("exscan", "exscan", _whole, Everyone.prefixes, reduces=True, prefix=0)
BARRIER = _declare("barrier", None, lambda size: 0.0)
