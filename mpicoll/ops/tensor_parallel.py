"""Operators that join the layers of a model whose weights are split between ranks."""

from functools import partial
from typing import Any

from ..collectives import ALLGATHER, ALLREDUCE, SCATTER
from ..communicator import Communicator
from . import local
from .attributes import naming, ring
from .declarations import Gradient, as_collective, declare, shape_of
from .queueing import is_indirect, when_ready


@declare(shape_of, Gradient("c_allreduce_sum"), is_local=True)
def c_identity(
    x: Any,
    ring_id: int = 0,
    use_calc_stream: bool = True,
    use_model_parallel: bool = True,
    out: Any = None,
) -> Any:
    """A copy of `x`, whose gradient is summed over the ranks. Local."""
    if not use_calc_stream or is_indirect(x, out):
        return when_ready("c_identity", locals())
    ring("c_identity", ring_id)
    try:
        return local.copied(x, out)
    except (TypeError, ValueError) as error:
        raise naming("c_identity", error) from None


@declare(as_collective(ALLREDUCE), Gradient("c_identity"))
def mp_allreduce_sum(
    x: Any, ring_id: int = 0, use_calc_stream: bool = True, out: Any = None
) -> Any:
    """The sum of all ranks' `x`, whose gradient passes through unchanged."""
    if is_indirect(x, out):
        return when_ready("mp_allreduce_sum", locals())
    return ring("mp_allreduce_sum", ring_id).allreduce(x, out=out, async_op=not use_calc_stream)


@declare(as_collective(ALLGATHER, axis=-1), Gradient("c_split"))
def c_concat(
    x: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    rank: int | None = None,
    use_calc_stream: bool = True,
    use_model_parallel: bool = True,
    out: Any = None,
) -> Any:
    """All ranks' `x`, concatenated on the last axis in rank order."""
    if is_indirect(x, out):
        return when_ready("c_concat", locals())
    return ring("c_concat", ring_id, nranks, rank).allgather(
        x, axis=-1, out=out, async_op=not use_calc_stream
    )


@declare(as_collective(SCATTER, axis=-1), Gradient("c_concat"), is_local=True)
def c_split(
    x: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    rank: int | None = None,
    use_calc_stream: bool = True,
    use_model_parallel: bool = True,
    out: Any = None,
) -> Any:
    """On rank r, a copy of block r of the last axis of its own `x`. Local."""
    if not use_calc_stream or is_indirect(x, out):
        return when_ready("c_split", locals())
    comm = ring("c_split", ring_id, nranks, rank, is_local=True)
    try:
        return local.copied(x, out, partial(_own_block, comm))
    except (TypeError, ValueError) as error:
        raise naming("c_split", error) from None


def _own_block(comm: Communicator, x: Any) -> Any:
    if not x.shape or x.shape[-1] % comm.size:
        raise ValueError(f"the last axis of shape {x.shape} is not divisible by {comm.size} ranks")
    width = x.shape[-1] // comm.size
    return x[..., comm.rank * width : (comm.rank + 1) * width]
