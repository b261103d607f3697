"""A complete request, worked out into the parts that each rank sends and receives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from .. import dtypes
from ..arrays import Operand
from ..backend import NOTHING, Call
from ..collectives import Collective, Shape
from ..dtypes import DType
from .requests import Request, sign


class Rows(NamedTuple):
    """How the rows of an uneven collective are shared out."""

    sent: Sequence[int]
    """To each rank, if that rank receives."""
    received: Sequence[int]
    """From each rank, if this rank receives."""
    most: int
    """Between any two ranks."""
    stamp: object
    """Equal on all ranks only if they work from the same counts."""


@dataclass(slots=True)
class Plan:
    request: Request
    call: Call
    shape: Shape | None
    """Of this rank's result, if it gets one."""
    sends: bool
    """Whether this rank's input is used."""
    outer: int
    """The product of the lengths before the axis: above 1, blocks are not contiguous."""
    counts: list[int] | None
    ordinals: tuple[int | None, ...] = ()
    """Each rank's device, for a call on devices."""
    runner: Any = None
    """The device's backend and its kernel, once they have been chosen."""
    tiles: dict[int, Call] = field(default_factory=dict)
    """Where `outer` is above 1, the call for a tile of each length."""
    lessons: int = 0
    """How often it has been taught to the fast path."""

    def check_out(self, target: Operand | None) -> None:
        if target is None or self.shape is None:
            return
        out, dtype = target.data, self.call.dtype
        if dtypes.native(out.dtype) != dtype:
            raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {dtype}")
        if out.shape != self.shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {self.shape}")
        if target.device != self.request.device:
            raise ValueError(f"out is on {target.device}, but x is on {self.request.device}")


def make_plan(
    collective: Collective,
    request: Request,
    rank: int,
    size: int,
    rows: Rows | None = None,
    ordinals: tuple[int | None, ...] = (),
) -> Plan:
    assert request.shape is not None and request.dtype is not None
    dtype, root, axis = dtypes.decode(request.dtype), request.root or 0, request.axis or 0
    signature = sign(request.essence(), request.form, rows and rows.stamp, ordinals)
    shape = collective.result_shape(request.shape, size, axis)
    if rows is None:
        block = prod(request.shape) // (size if collective.splits else 1)
        sent: Sequence[int] = [block] * size
        received = sent
    else:
        row = prod(shape[1:])
        shape, block = (sum(rows.received), *shape[1:]), rows.most * row
        sent, received = [n * row for n in rows.sent], [n * row for n in rows.received]
    call = route(collective, dtype, request.reduction, root, rank, sent, received, block, signature)
    return Plan(
        request,
        call,
        shape if rank == root or not collective.to_root else None,
        sends=rank == root or not collective.from_root,
        outer=prod(request.shape[:axis]) if size > 1 and block else 1,
        counts=None if rows is None else list(rows.received),
        ordinals=ordinals,
    )


def route(
    collective: Collective,
    dtype: DType,
    reduction: str | None,
    root: int,
    rank: int,
    sent: Sequence[int],
    received: Sequence[int],
    block: int,
    signature: int,
) -> Call:
    """The call in which this rank has `sent[r]` elements for rank r, and gets `received[r]`."""
    ranks = range(len(sent))
    senders = (root,) if collective.from_root else ranks
    receivers = (root,) if collective.to_root else ranks
    sends = _parts(sent, collective.splits, receivers if rank in senders else ())
    receives = _parts(received, collective.joins, senders if rank in receivers else ())
    return Call(collective, dtype, reduction, root, sends, receives, block, signature)


def _parts(lengths: Sequence[int], consecutive: bool, used: Sequence[int]) -> tuple[slice, ...]:
    ends = accumulate(lengths) if consecutive else lengths
    return tuple(
        slice(end - length, end) if peer in used else NOTHING
        for peer, (end, length) in enumerate(zip(ends, lengths, strict=True))
    )
