"""Collectives that autograd can follow. The backward pass of each is its declared adjoint.

The gradients are those of the sum of all ranks' losses, and every rank must run the backward pass.
`comm` is a Communicator or an mpicoll process group, and by default ring 0.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import collectives as declared
from .. import dtypes
from ..collectives import COLLECTIVES, Collective
from ..communicator import Communicator
from ..world import get_comm
from . import graph
from .group import ProcessGroup

Ring = Communicator | ProcessGroup | None


def allreduce(x: torch.Tensor, op: str = "sum", *, comm: Ring = None) -> torch.Tensor:
    """The sum or avg of all ranks' `x`."""
    return _call(declared.ALLREDUCE, x, comm, op=op)


def reduce(x: torch.Tensor, op: str = "sum", *, root: int = 0, comm: Ring = None) -> torch.Tensor:
    """The sum or avg of all ranks' `x` on the root, and an empty tensor on the others."""
    return _call(declared.REDUCE, x, comm, op=op, root=root)


def reduce_scatter(
    x: torch.Tensor, op: str = "sum", *, axis: int = 0, comm: Ring = None
) -> torch.Tensor:
    """On rank r, block r along `axis` of the sum or avg of all ranks' `x`."""
    return _call(declared.REDUCE_SCATTER, x, comm, op=op, axis=axis)


def broadcast(x: torch.Tensor | None = None, *, root: int = 0, comm: Ring = None) -> torch.Tensor:
    """The root's `x`. That of the others is not read, and has a gradient of zero."""
    return _call(declared.BROADCAST, x, comm, root=root)


def allgather(x: torch.Tensor, *, axis: int = 0, comm: Ring = None) -> torch.Tensor:
    """All ranks' `x`, concatenated along `axis`."""
    return _call(declared.ALLGATHER, x, comm, axis=axis)


def gather(x: torch.Tensor, *, root: int = 0, axis: int = 0, comm: Ring = None) -> torch.Tensor:
    """As `allgather` on the root, and an empty tensor on the others."""
    return _call(declared.GATHER, x, comm, root=root, axis=axis)


def scatter(
    x: torch.Tensor | None = None, *, root: int = 0, axis: int = 0, comm: Ring = None
) -> torch.Tensor:
    """On rank r, block r along `axis` of the root's `x`."""
    return _call(declared.SCATTER, x, comm, root=root, axis=axis)


def alltoall(x: torch.Tensor, *, comm: Ring = None) -> torch.Tensor:
    """On rank r, block r of axis 0 of each rank's `x`."""
    return _call(declared.ALLTOALL, x, comm)


def allgatherv(x: torch.Tensor, *, comm: Ring = None) -> torch.Tensor:
    """As `allgather` on axis 0, whose length may differ between ranks."""
    return _call(declared.ALLGATHERV, x, comm)


def gatherv(x: torch.Tensor, *, root: int = 0, comm: Ring = None) -> torch.Tensor:
    """As `allgatherv` on the root, and an empty tensor on the others."""
    return _call(declared.GATHERV, x, comm, root=root)


def scatterv(
    x: torch.Tensor | None = None,
    counts: Sequence[int] | None = None,
    *,
    root: int = 0,
    comm: Ring = None,
) -> torch.Tensor:
    """On rank r, the next `counts[r]` rows of the root's `x`; by default as tensor_split."""
    return _call(declared.SCATTERV, x, comm, counts=counts, root=root)


def alltoallv(x: torch.Tensor, send_counts: Sequence[int], *, comm: Ring = None) -> torch.Tensor:
    """Send rank r the next `send_counts[r]` rows. The result's rows are in rank order."""
    return _call(declared.ALLTOALLV, x, comm, send_counts=send_counts)


def _call(collective: Collective, x: Any, ring: Ring, **options: Any) -> Any:
    comm = _communicator(ring)
    try:
        if not (isinstance(x, torch.Tensor) or (x is None and collective.from_root)):
            raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
        if collective.reduces:
            options["op"] = dtypes.name_reduction(options["op"])
            if options["op"] not in ("sum", "avg") and graph.is_tracked(x):
                raise ValueError(f"op {options['op']!r} has no gradient; pass x.detach()")
    except (TypeError, ValueError) as error:
        comm.reject(collective.name, error)
    if (anchor := graph.tracked_anywhere(comm, x)) is None:
        return _run(collective, x, comm, options)[0]
    return _Collective.apply(anchor, (collective, x, comm, options))


def _communicator(ring: Any) -> Communicator:
    if isinstance(ring, Communicator):
        return ring
    if isinstance(ring, ProcessGroup):
        return ring.comm
    if ring is not None:
        raise TypeError(f"comm must be a Communicator or an mpicoll process group, got {ring!r}")
    return get_comm()


def _run(
    collective: Collective, x: Any, comm: Communicator, options: dict[str, Any]
) -> tuple[Any, list[int] | None]:
    """The result, and for an uneven collective the rows that came from each rank."""
    call, source = getattr(comm, collective.name), graph.detached(x)
    if collective.from_root and comm.rank != options["root"]:
        source, options = None, {**options, "like": graph.ON_HOST if x is None else source}
    if collective.uneven:
        result, counts = call(source, **options, return_counts=True)
    else:
        result, counts = call(source, **options), None
    return graph.or_empty(result, x), counts


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, call: Any) -> Any:
        collective, x, ctx.comm, ctx.options = call
        result, ctx.counts = _run(*call)
        ctx.collective, ctx.is_input = collective, anchor is x
        ctx.shape = None if x is None else x.shape
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        collective, comm = ctx.collective, ctx.comm
        if collective.adjoint is None:
            # Each rank gets everyone's gradients of its own rows.
            mine = _call(declared.ALLTOALLV, grad, comm, send_counts=ctx.counts)
            result = mine.reshape(comm.size, *ctx.shape).sum(0)
        else:
            adjoint = COLLECTIVES[collective.adjoint]
            options = {name: ctx.options[name] for name in ("root", "axis") if name in ctx.options}
            if adjoint.reduces:
                options["op"] = "sum"
            if adjoint.uneven and adjoint.splits:
                is_told = not adjoint.from_root or comm.rank == options["root"]
                name = "counts" if adjoint.from_root else "send_counts"
                options[name] = ctx.counts if is_told else None
            result = _call(adjoint, grad, comm, **options)
        if not ctx.is_input:
            return None, None
        if ctx.options.get("op") == "avg":
            result = result / comm.size
        return graph.fitted(result, ctx.shape), None
