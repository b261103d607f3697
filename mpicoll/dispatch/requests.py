"""What one rank asks of a collective, and whether that fits what the others ask."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from .. import dtypes, reductions
from ..arrays import ARRAY, CPU
from ..collectives import BARRIER, UNKNOWN, Collective, Shape, as_integer, as_rank
from ..errors import MismatchError, PeerError, name_ranks

_MOST_VARIANTS_SHOWN = 8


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
    """The rows that go to each rank, where all ranks must agree on those."""
    varying: int | None = None
    """The axis in whose length the ranks may differ."""
    concat_axis: int | None = None
    form: int = ARRAY
    told_form: bool = False
    """Whether all ranks' results take the form of the root's input."""
    error: str | None = None
    arrays: tuple[tuple[str | bytes, Shape, str], ...] | None = None
    """For allreduce_many, each array's dtype, shape and device."""
    ordinal: int | None = None
    """Which device of that type. Ranks differ in it, but each has to know the others'."""
    number: Any = None
    """The input, if it is one of Python's numbers."""
    units: tuple[str, ...] = ()
    """Of the arrays that have one."""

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
        if self.concat_axis is not None:
            options = {"split_axis": self.axis or None, "concat_axis": self.concat_axis or None}
        elif self.varying == self.axis == 0:
            del options["axis"]
        parts += [f"{name}={value!r}" for name, value in options.items() if value is not None]
        if self.counts is not None:
            parts.append(f"counts={list(self.counts)}")
        return f"{self.name}({', '.join(parts)})"

    def essence(self) -> tuple[Any, ...]:
        """All that must be equal on every rank."""
        dtype = self.dtype and dtypes.identify(self.dtype)
        shape = self.shape
        if self.varying is not None and shape is not None:
            shape = (*shape[: self.varying], UNKNOWN, *shape[self.varying + 1 :])
        return (*self[:4], self.concat_axis, dtype, self.device, shape, self.counts, self.arrays)

    def kind(self, ordinals: Any) -> int:
        """A signature of all but its lengths."""
        *options, shape, _, _ = self.essence()
        return sign(options, len(shape), self.form if self.told_form else None, ordinals)


def sign(*values: Any) -> int:
    """A hash of plain values that is the same in every process. Never a reserved 0 or 1."""
    digest = blake2b(repr(values).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 2


class Meeting(Collective):
    """A step in which the ranks only agree on `request`. Compiled code can run it."""

    request: Request
    signature: int

    def __init__(self, request: Request) -> None:
        super().__init__(request.name, None, BARRIER.bus_factor, runs_as=BARRIER)
        vars(self).update(request=request, signature=sign(request.essence()))


def check_options(given: Any, size: int) -> None:
    """Refuse `Arguments` whose options are bad whatever the array."""
    collective, counts = given.collective, given.counts
    if collective.rooted:
        as_rank("root", given.root, size)
    if collective.splits or collective.joins:
        as_integer("axis", given.axis)
    if collective.splits and collective.joins:
        as_integer("concat_axis", given.concat_axis)
    if counts is not None:
        if not isinstance(counts, tuple):
            raise TypeError(f"counts must be a sequence of {size} integers, got {counts!r}")
        if len(counts) != size or min([as_integer("each count", each) for each in counts]) < 0:
            raise ValueError(
                f"counts must be {size} non-negative integers, one for each rank; "
                f"got {list(counts)}"
            )


def check(
    given: Any, example: Any, device: str | None, rank: int, size: int, function: str | None = None
) -> Request:
    """The request of `Arguments` whose input has the shape, dtype and form in `example`.

    `function` names the one that they reduce with, if any. Raises the error that they deserve.
    """
    collective, root, counts = given.collective, given.root, given.counts
    if given.x is None and (root == rank or not collective.from_root):
        raise TypeError("x is None" + (" on the root" if collective.from_root else ""))
    if example is None:
        return Request(collective.name, None, root, given.axis, device=device, counts=counts)
    shape, dtype, form = tuple(example[0]), dtypes.native(example[1]), example[2]
    reduction = axis = concat_axis = varying = None
    if collective.reduces:
        reduction = function or dtypes.check_reduction(reductions.name_of(given.op), dtype)
    collective.result_shape(shape, size, given.axis, given.concat_axis)
    if collective.splits or collective.joins:
        axis = collective.check_axis(shape, given.axis)
    if collective.splits and collective.joins:
        concat_axis = collective.check_axis(shape, given.concat_axis)
    if collective.uneven and (collective.joins or collective.private):
        varying = axis if concat_axis is None else concat_axis
    has_input = rank == root or not collective.from_root
    if collective.uneven and axis is not None and collective.splits and has_input:
        length = shape[axis]
        counts = counts or tuple(length // size + (peer < length % size) for peer in range(size))
        if sum(counts) != length:
            rows = "rows" if axis == 0 else f"along axis {axis}"
            raise ValueError(
                f"counts {list(counts)} add up to {sum(counts)}, but x has {length} {rows}"
            )
    return Request(
        *(collective.name, reduction, root, axis, dtypes.encode(dtype), shape, device),
        *(None if axis == concat_axis else counts, varying, concat_axis, form),
        told_form=collective.from_root,
    )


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
    holders: dict[str, list[int]] = {}
    for peer, request in enumerate(requests):
        for unit in set(request.units):
            holders.setdefault(unit, []).append(peer)
    if len(holders) > 1:
        found = "; ".join(f"{name_ranks(who, hosts)}: {unit}" for unit, who in holders.items())
        raise MismatchError(
            f"{name}: only numbers are moved, and the arrays differ in their unit, so nothing was "
            f"written. {found}"
        )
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
            shown = (f"{dtypes.identify(dtype)} {shape} on {at}" for dtype, shape, at in kinds)
            lines.append(f"  xs[{i}] is {' against '.join(shown)}")
            break
    raise MismatchError(
        f"{name}: the ranks made different calls, so nothing was written:\n"
        + "\n".join(lines)
        + "\nAll ranks of a ring must make the same collectives in the same order."
    )


def _complete(request: Request, requests: Sequence[Request]) -> Request:
    if request.root is None or not (root := requests[request.root]).told_form:
        return request
    if root.name != request.name:
        return request
    # Off the root, a number is only a placeholder for the root's.
    if request.shape is None or (request.number is not None and root.shape == ()):
        axis, ndim = request.axis, len(root.shape or ())
        if axis is not None and -ndim <= axis < 0:
            axis += ndim
        device = request.device or root.device
        request = request._replace(axis=axis, dtype=root.dtype, shape=root.shape, device=device)
    return request._replace(counts=request.counts or root.counts, form=root.form, told_form=True)
