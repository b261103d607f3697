"""What one rank asks of a collective, and whether that fits what the others ask."""

import operator
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from .. import dtypes
from ..arrays import ARRAY, CPU, Operand
from ..collectives import (
    ALLTOALLV,
    SCATTERV,
    Collective,
    Shape,
    as_integer,
    as_rank,
)
from ..errors import MismatchError, PeerError, name_ranks

_MOST_VARIANTS_SHOWN = 8


class Options(NamedTuple):
    """A collective's arguments other than its arrays, as the caller gave them."""

    op: Any = None
    root: Any = 0
    axis: Any = 0
    counts: Any = None
    label: str | None = None
    """The name of the public call, where the arrays are mpicoll's own: no plug-in's business."""


class Request(NamedTuple):
    """One rank's checked call. A rank without an input leaves the array's fields None."""

    name: str
    reduction: str | None = None
    root: int | None = None
    axis: int | None = None
    dtype: str | bytes | None = None
    shape: Shape | None = None
    device: str | None = None
    counts: tuple[int, ...] | None = None
    """For scatterv, the rows that go to each rank."""
    uneven: bool = False
    """Whether ranks may differ in the length of axis 0."""
    form: int = ARRAY
    error: str | None = None
    arrays: tuple[tuple[str | bytes, Shape, str], ...] | None = None
    """For allreduce_many, each array's dtype, shape and device."""
    ordinal: int | None = None
    """Which device of that type. Ranks differ in it, but each has to know the others'."""

    def __str__(self) -> str:
        parts = []
        if self.dtype is not None:
            place = "" if self.device == CPU else f" on {self.device}"
            parts.append(f"{dtypes.identify(self.dtype)} {self.shape}{place}")
        elif self.device is not None:
            parts.append(f"result on {self.device}")
        if self.arrays is not None:
            parts.append(f"{len(self.arrays)} arrays")
        options = {"op": self.reduction, "root": self.root, "axis": self.axis}
        parts += [f"{name}={value!r}" for name, value in options.items() if value is not None]
        if self.counts is not None:
            parts.append(f"counts={list(self.counts)}")
        return f"{self.name}({', '.join(parts)})"

    def essence(self) -> tuple[Any, ...]:
        """All that must be equal on every rank."""
        dtype = self.dtype and dtypes.identify(self.dtype)
        shape = self.shape[1:] if self.uneven and self.shape is not None else self.shape
        return (*self[:4], dtype, shape, self.device, self.counts, self.arrays)


def sign(*values: Any) -> int:
    """A hash of plain values that is the same in every process. Never a reserved 0 or 1."""
    digest = blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 2


def check(
    collective: Collective,
    options: Options,
    source: Operand | None,
    device: str | None,
    rank: int,
    size: int,
) -> Request:
    """This rank's request, or the ValueError or TypeError that its arguments deserve."""
    name = options.label or collective.name
    root = as_rank("root", options.root, size) if collective.rooted else None
    counts = _check_counts(collective, options.counts, size)
    if source is None:
        if root == rank or not collective.from_root:
            raise TypeError("x is None" + (" on the root" if collective.from_root else ""))
        axis = as_integer("axis", options.axis) if collective.takes_axis else None
        return Request(name, None, root, axis, device=device, counts=counts)
    shape, dtype = tuple(source.data.shape), dtypes.native(source.data.dtype)
    reduction = dtypes.check_reduction(options.op, dtype) if collective.reduces else None
    collective.result_shape(shape, size, options.axis)
    axis = collective.check_axis(shape, options.axis) if collective.takes_axis else None
    if counts is not None and sum(counts) != shape[0]:
        raise ValueError(
            f"counts {list(counts)} add up to {sum(counts)}, but x has {shape[0]} rows"
        )
    if collective is SCATTERV and counts is None and rank == root:
        counts = tuple(shape[0] // size + (peer < shape[0] % size) for peer in range(size))
    return Request(
        *(name, reduction, root, axis, dtypes.encode(dtype), shape, source.device),
        counts=counts if collective is SCATTERV else None,
        uneven=collective.uneven and not collective.from_root,
        form=source.form if collective.from_root else ARRAY,
    )


def as_counts(counts: Any) -> Any:
    """Counts from any sequence or array, in a form that can be hashed."""
    if type(counts) is not list and type(counts) is not tuple:
        counts = counts.tolist() if hasattr(counts, "tolist") else counts
        if not isinstance(counts, Sequence):
            return counts
    try:
        return tuple(map(operator.index, counts))
    except TypeError:
        return list(counts)  # Never remembered, though (1.0,) would equal (1,).


def _check_counts(collective: Collective, counts: Any, size: int) -> tuple[int, ...] | None:
    if counts is None and collective is not ALLTOALLV:
        return None
    if not isinstance(counts, tuple | list):
        raise TypeError(f"counts must be a sequence of {size} integers, got {counts!r}")
    checked = tuple(as_integer("each count", count) for count in counts)
    if len(checked) != size or min(checked) < 0:
        raise ValueError(
            f"counts must be {size} non-negative integers, one for each rank; got {list(checked)}"
        )
    return checked


def reconcile(requests: Sequence[Request], rank: int, hosts: Sequence[str]) -> Request:
    """This rank's request, completed from the root's. Raises if the ranks do not fit together."""
    name = requests[rank].name
    if faulty := [peer for peer, request in enumerate(requests) if request.error]:
        first = requests[faulty[0]]
        alike = [peer for peer in faulty if requests[peer].error == first.error]
        rest = sorted(set(faulty) - set(alike))
        error = PeerError(
            f"{name}: {name_ranks(alike, hosts)} passed bad arguments to {first.name}: "
            f"{first.error}" + (f"; so did {name_ranks(rest, hosts)}" if rest else "")
        )
        error.rejections = {peer: str(requests[peer].error) for peer in faulty}
        raise error
    completed = [_complete(request, requests) for request in requests]
    variants: dict[tuple[Any, ...], list[int]] = {}
    for peer, request in enumerate(completed):
        variants.setdefault(request.essence(), []).append(peer)
    if len(variants) == 1:
        return completed[rank]
    lines = [f"  {name_ranks(ranks, hosts)}: {requests[ranks[0]]}" for ranks in variants.values()]
    if len(lines) > _MOST_VARIANTS_SHOWN:
        lines[_MOST_VARIANTS_SHOWN:] = [f"  and {len(lines) - _MOST_VARIANTS_SHOWN} more variants"]
    lists = [request.arrays for request in requests if request.arrays is not None]
    for i, items in enumerate(zip(*lists, strict=False)):
        if len(kinds := dict.fromkeys(items)) > 1:
            found = (
                f"{dtypes.identify(dtype)} {shape} on {place}" for dtype, shape, place in kinds
            )
            lines.append(f"  xs[{i}] is {' against '.join(found)}")
            break
    raise MismatchError(
        f"{name}: the ranks made different calls, so nothing was written:\n"
        + "\n".join(lines)
        + "\nAll ranks of a ring must make the same collectives in the same order."
    )


def _complete(request: Request, requests: Sequence[Request]) -> Request:
    if request.root is None or (root := requests[request.root]).name != request.name:
        return request
    if request.shape is None and root.shape is not None:
        axis = request.axis
        if axis is not None and -len(root.shape) <= axis < 0:
            axis += len(root.shape)
        device = request.device or root.device
        request = request._replace(axis=axis, dtype=root.dtype, shape=root.shape, device=device)
    return request._replace(counts=request.counts or root.counts, form=root.form)
