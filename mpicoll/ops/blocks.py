"""Operators that move whole arrays, or equal blocks of axis 0, between all ranks."""

from typing import Any

from ..collectives import ALLGATHER, ALLTOALL, BROADCAST, REDUCE_SCATTER, SCATTER
from .attributes import ring
from .declarations import Gradient, as_collective, declare
from .queueing import is_indirect, when_ready


@declare(as_collective(BROADCAST), Gradient("c_reduce_sum", renamed={"root_id": "root"}))
def c_broadcast(
    x: Any = None,
    root: int = 0,
    ring_id: int = 0,
    use_calc_stream: bool = True,
    out: Any = None,
    like: Any = None,
) -> Any:
    """The root's `x`, on every rank. The others may pass None, and `like` for its type."""
    if is_indirect(x, out):
        return when_ready("c_broadcast", locals())
    return ring("c_broadcast", ring_id).broadcast(
        x, root=root, out=out, like=like, async_op=not use_calc_stream
    )


@declare(as_collective(ALLGATHER), Gradient("c_reducescatter"))
def c_allgather(
    x: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    use_calc_stream: bool = True,
    out: Any = None,
) -> Any:
    """All ranks' `x`, concatenated on axis 0 in rank order."""
    if is_indirect(x, out):
        return when_ready("c_allgather", locals())
    return ring("c_allgather", ring_id, nranks).allgather(x, out=out, async_op=not use_calc_stream)


@declare(as_collective(REDUCE_SCATTER), Gradient("c_allgather"))
def c_reducescatter(
    x: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    use_calc_stream: bool = True,
    out: Any = None,
) -> Any:
    """On rank r, block r of axis 0 of the sum of all ranks' `x`."""
    if is_indirect(x, out):
        return when_ready("c_reducescatter", locals())
    return ring("c_reducescatter", ring_id, nranks).reduce_scatter(
        x, out=out, async_op=not use_calc_stream
    )


@declare(as_collective(SCATTER))
def c_scatter(
    x: Any = None,
    root: int = 0,
    ring_id: int = 0,
    nranks: int | None = None,
    use_calc_stream: bool = True,
    out: Any = None,
    like: Any = None,
) -> Any:
    """On rank r, block r of axis 0 of the root's `x`. The others may pass None."""
    if is_indirect(x, out):
        return when_ready("c_scatter", locals())
    return ring("c_scatter", ring_id, nranks).scatter(
        x, root=root, out=out, like=like, async_op=not use_calc_stream
    )


@declare(as_collective(ALLTOALL), Gradient("alltoall"))
def alltoall(
    x: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    use_calc_stream: bool = True,
    out: Any = None,
) -> Any:
    """Block j of rank r's result is block r of rank j's `x`, on axis 0."""
    if is_indirect(x, out):
        return when_ready("alltoall", locals())
    return ring("alltoall", ring_id, nranks).alltoall(x, out=out, async_op=not use_calc_stream)
