"""A collective as a linear function of one array: its result's shape, and its adjoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .. import reductions
from ..collectives import ALLTOALLV, COLLECTIVES, UNKNOWN, Collective, Shape, as_integer, as_rank
from ..communicator import Communicator

Counts = tuple[int, ...]
Apply = Callable[..., Any]
"""`apply(call, *inputs)` makes a call in a way that the framework can differentiate again."""

_AXES = ("axis", "split_axis", "concat_axis")


@dataclass(frozen=True, eq=False)
class CollectiveCall:
    """A collective with all its arguments but the array."""

    collective: Collective
    comm: Communicator
    options: Mapping[str, Any]
    """Those of `op`, `root` and the axes that it takes."""
    sent: Counts | None = None
    """The length of the block for each rank, if an uneven call was given them."""
    received: Counts | None = None
    """The length of the block from each rank, if it was given them. They are checked."""
    is_static: bool = False
    """Whether every rank has those counts, so that none need be exchanged for the adjoint."""

    is_local = False
    is_linear = True
    outputs = 1

    @classmethod
    def checked(
        cls,
        collective: Collective,
        comm: Communicator,
        sent: Any = None,
        received: Any = None,
        **options: Any,
    ) -> "CollectiveCall":
        """From a user's arguments, which are copied: they may change before the backward pass."""
        for name, value in options.items():
            if name == "op":
                options[name] = (
                    value if reductions.is_function(value) else reductions.name_of(value)
                )
            elif name == "root":
                options[name] = as_rank(name, value, comm.size)
            else:
                options[name] = as_integer(name, value)
        return cls(collective, comm, options, _counts(sent, comm), _counts(received, comm))

    @property
    def name(self) -> str:
        return self.collective.name

    @property
    def lacks_gradient(self) -> str | None:
        """Why the call has no gradient, if it has none."""
        op = self.options.get("op", "sum")
        return None if op in ("sum", "avg") else f"op {op!r} has no gradient"

    @property
    def reads_input(self) -> bool:
        return not self.collective.from_root or self.options["root"] == self.comm.rank

    @property
    def has_result(self) -> bool:
        if self.collective.prefix == self.comm.rank == 0:
            op = self.options["op"]
            if isinstance(op, str):
                return reductions.identity(op, np.dtype(int)) is not None
            return getattr(op, "identity", None) is not None
        return not self.collective.to_root or self.options["root"] == self.comm.rank

    @property
    def keywords(self) -> dict[str, Any]:
        """For the communicator's method."""
        if self.sent is None or not self.reads_input:
            return dict(self.options)
        return {**self.options, "send_counts" if self.collective.joins else "counts": self.sent}

    def run(self, inputs: Sequence[Any], like: Any, out: Any = None) -> Any:
        """The plain call. A rank without an input gets its result in the type of `like`."""
        method = partial(getattr(self.comm, self.name), out=out, **self.keywords)
        if not self.reads_input:
            return method(None, like=like)
        if self.received is None or not (self.collective.joins and self.has_result):
            return method(inputs[0])
        result, counts = method(inputs[0], return_counts=True)
        if tuple(counts) != self.received:
            raise ValueError(
                f"{self.name}: recv_counts is {list(self.received)}, but the ranks sent {counts}"
            )
        return result

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shape of the result, on the ranks that have one. -1 is an unknown length."""
        shape, collective, size = shapes[0], self.collective, self.comm.size
        if not (collective.splits or collective.joins):
            return [shape]
        split, concat = self._axes(shape)
        blocks, result = self.blocks(shape), list(shape or (1,))
        is_known = self.is_static or not (collective.uneven and collective.splits)
        result[split] = blocks[self.comm.rank] if is_known else UNKNOWN
        if collective.joins and collective.uneven:
            result[concat] = UNKNOWN if self.received is None else sum(self.received)
        elif collective.joins and result[concat] != UNKNOWN:
            result[concat] *= size
        return [tuple(result)]

    def with_trailing_axis(self) -> "CollectiveCall":
        """The same call for arrays with one more axis at the end, such as that of a batch."""
        shifted = {name: axis - 1 for name in _AXES if (axis := self.options.get(name, 0)) < 0}
        return replace(self, options={**self.options, **shifted})

    def saved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """What `pull_back` needs of the forward call."""
        return []

    def pull_back(
        self, grads: Sequence[Any], shape: Shape, saved: Sequence[Any], apply: Apply
    ) -> Any:
        """The gradient of an input of `shape`, from that of the result."""
        (grad,), size = grads, self.comm.size
        if self.collective.prefix is not None:
            return self._pull_back_prefix(grad, shape, apply)
        adjoint = self.adjoint(shape)
        result = apply(adjoint, grad)
        is_undivided = self.options.get("op") == "avg" and not adjoint.collective.reduces
        return result / size if is_undivided else result

    def adjoint(self, shape: Shape) -> "CollectiveCall":
        """The declared adjoint of the call on an input of `shape`."""
        forward, given = self.collective, self.options
        assert forward.adjoint is not None
        collective = COLLECTIVES[forward.adjoint]
        options = {name: given[name] for name in ("root", "axis") if name in given}
        if "split_axis" in given:
            options |= {"split_axis": given["concat_axis"], "concat_axis": given["split_axis"]}
        if collective.reduces:
            options["op"] = given.get("op", "sum")
        sent = received = None
        if forward.uneven and forward.joins:
            sent = self._received(shape)
        if forward.uneven and forward.splits and self.is_static:
            received = self.blocks(shape)
        return CollectiveCall(collective, self.comm, options, sent, received, self.is_static)

    def _pull_back_prefix(self, grad: Any, shape: Shape, apply: Apply) -> Any:
        """The adjoint of a scan runs from the last rank to the first, so ranks swap places."""
        comm, rank = self.comm, self.comm.rank
        if tuple(grad.shape) != shape:
            grad = grad.sum().expand(shape)  # Zeros, from the empty result of the first rank.
        if self.options["op"] == "avg":
            grad = grad / max(len(self.collective.sources(rank, comm.size, 0)), 1)
        opposite = tuple(int(peer + rank == comm.size - 1) for peer in range(comm.size))
        mirror = replace(self, collective=ALLTOALLV, options={}, sent=opposite, received=opposite)
        summing = replace(self.adjoint(shape), options={"op": "sum"})
        return apply(mirror, apply(summing, apply(mirror, grad[None])))[0]

    def _axes(self, shape: Shape) -> tuple[int, int]:
        """The axis that is cut into blocks, and the one on which blocks are joined."""
        axis, check = self.options.get("axis", 0), self.collective.check_axis
        split, concat = (check(shape, self.options.get(name, axis)) for name in _AXES[1:])
        return split, concat

    def blocks(self, shape: Shape) -> Counts:
        """The length of the block for each rank, on the axis that is cut."""
        axis, size = self._axes(shape)[0], self.comm.size
        length = shape[axis] if shape else 1
        if self.sent is not None:
            if length != UNKNOWN and sum(self.sent) != length:
                raise ValueError(
                    f"the counts add up to {sum(self.sent)}, but axis {axis} of shape {shape} "
                    f"has length {length}"
                )
            return self.sent
        if length == UNKNOWN or not self.collective.splits:
            return (length,) * size
        if length % size and not self.collective.uneven:
            raise ValueError(f"axis {axis} of shape {shape} is not divisible by {size} ranks")
        return tuple(length // size + (rank < length % size) for rank in range(size))

    def _received(self, shape: Shape) -> Counts:
        """The length of the block from each rank, which the ranks exchange if it is not known."""
        if self.is_static and self.received is not None:
            return self.received
        split, concat = self._axes(shape)
        lengths = self.blocks(shape) if split == concat else (shape[concat],) * self.comm.size
        return tuple(self.comm.alltoall(np.array(lengths)).tolist())


def _counts(given: Any, comm: Communicator) -> Counts | None:
    if given is None:
        return None
    listed = given.tolist() if hasattr(given, "tolist") else given
    if not hasattr(listed, "__iter__"):
        raise TypeError(f"counts must be a sequence of integers, got {given!r}")
    counts = tuple(as_integer("each count", count) for count in listed)
    if len(counts) != comm.size or min(counts) < 0:
        raise ValueError(f"expected a count of 0 or more for each of {comm.size} ranks: {counts}")
    return counts
