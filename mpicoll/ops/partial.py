"""Operators that cut a flattened array into equal chunks, and move only one of them."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from .. import arrays
from ..arrays import Operand
from ..arrays.memory import HOST
from ..collectives import UNKNOWN, Shape, as_integer
from ..communicator import Communicator
from ..dispatch.work import Work
from ..dtypes import native
from . import local, messages
from .attributes import at_least, naming, ring
from .declarations import Arguments, declare, shape_of
from .messages import Expected, expected, held_sends, ring_to
from .queueing import is_indirect, when_ready


@lru_cache(maxsize=1024, typed=True)
def _chunk(shape: Shape, num: Any, id: Any) -> slice:
    """Where chunk `id` of `num` lies in a flattened array of `shape`."""
    num, id = at_least("num", num, 1), as_integer("id", id)
    if not 0 <= id < num:
        raise ValueError(f"id {id} is not one of num={num} chunks; expected 0 to {num - 1}")
    count = 0 if UNKNOWN in shape else prod(shape)
    if count % num:
        raise ValueError(f"shape {shape} has {count} elements, which is not divisible by {num}")
    return slice(id * count // num, (id + 1) * count // num)


def _chunk_of(x: Any, num: Any, id: Any) -> Any:
    if type(x) is np.ndarray:
        return x.reshape(-1)[_chunk(x.shape, num, id)]
    source = local.adopt(x)
    return local.flat(source)[_chunk(source.data.shape, num, id)]


def _sent_shape(arguments: Arguments) -> None:
    _chunk(
        (UNKNOWN,) if arguments["x"] is None else arguments["x"], arguments["num"], arguments["id"]
    )


@declare(_sent_shape, outputs=())
def partial_send(
    x: Any,
    peer: int = 0,
    ring_id: int = 0,
    num: int = 1,
    id: int = 0,
    use_calc_stream: bool = True,
) -> Any:
    """Cut the flattened `x` into `num` chunks, and send chunk `id` to `peer`."""
    comm = ring_to("partial_send", ring_id, peer)
    if held_sends or isinstance(x, Work):
        return messages.send(
            "partial_send", comm, x, peer, use_calc_stream, lambda x: [_chunk_of(x, num, id)]
        )
    try:
        chunk = _chunk_of(x, num, id)
    except (TypeError, ValueError) as error:
        raise naming("partial_send", error) from None
    return comm.send(chunk, peer, async_op=not use_calc_stream)


def _received_shape(arguments: Arguments) -> Shape:
    shape = expected(arguments["out_shape"], arguments["dtype"]).shape
    if shape is None:
        raise TypeError("out_shape is needed")
    _chunk(shape, arguments["num"], arguments["id"])
    return shape


@declare(_received_shape, inputs=())
def partial_recv(
    peer: int = 0,
    ring_id: int = 0,
    out_shape: Any = None,
    dtype: Any = None,
    num: int = 1,
    id: int = 0,
    use_calc_stream: bool = True,
    out: Any = None,
    like: Any = None,
) -> Any:
    """An array of `out_shape` whose chunk `id` of `num` comes from `peer`.

    The other chunks are zero, or with `out` stay as they were.
    """
    comm = ring_to("partial_recv", ring_id, peer)
    if use_calc_stream and type(out) is np.ndarray and out_shape is dtype is None:
        plain = type(num) is type(id) is int and 0 <= id < num and not out.size % num
        if plain and out.flags.carray:
            comm.recv(peer, out=out.reshape(num, -1)[id])
            return out
    try:
        wanted = expected(out_shape, dtype)
        target = None if out is None else wanted.check_out(out)
        shape = wanted.shape if target is None else target.data.shape
        if shape is None or UNKNOWN in shape:
            raise ValueError(f"out_shape must give every length, or out be passed; got {shape}")
        where = _chunk(shape, num, id)
        model = None if like is None else local.adopt(like, "like")
    except (TypeError, ValueError) as error:
        raise naming("partial_recv", error) from None
    if target is not None:
        return _receive_into(comm, peer, use_calc_stream, target, where, out)
    if use_calc_stream and model is None and wanted.dtype is not None:
        comm.recv(peer, out=(array := np.zeros(shape, wanted.dtype)).ravel()[where])
        return array

    def finish(chunk: Any) -> Any:
        data = local.adopt(chunk).data
        memory = HOST if model is None else model.memory
        result = local.placed(np.zeros(shape, native(data.dtype)), memory)
        memory.copy(result.reshape(-1)[where], data)
        return arrays.present(result, model, arrays.ARRAY)

    part = Expected((where.stop - where.start,), wanted.dtype)
    return messages.receive(comm, peer, use_calc_stream, part, None, like, finish)


def _receive_into(
    comm: Communicator, peer: int, blocking: bool, target: Operand, where: slice, out: Any
) -> Any:
    data, anything = target.data, Expected(None, None)
    if data.flags.c_contiguous:
        place = data.reshape(-1)[where]
        return messages.receive(comm, peer, blocking, anything, place, None, lambda _: out)

    def finish(chunk: Any) -> Any:
        local.copy_into_flat(target.memory, data, where.start, chunk)
        return out

    buffer = target.memory.empty((where.stop - where.start,), native(data.dtype))
    return messages.receive(comm, peer, blocking, anything, buffer, None, finish)


def _gathered_shape(arguments: Arguments) -> Shape:
    _chunk(shape := shape_of(arguments), arguments["nranks"] or 1, 0)
    return shape


@declare(_gathered_shape)
def partial_allgather(
    x: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    rank: int | None = None,
    use_calc_stream: bool = True,
    out: Any = None,
) -> Any:
    """An array shaped as `x`, whose flattened chunk j is that of rank j's `x`."""
    if not use_calc_stream or is_indirect(x, out):
        return when_ready("partial_allgather", locals())
    comm = ring("partial_allgather", ring_id, nranks, rank)
    if type(x) is np.ndarray and not x.size % comm.size:
        chunk = x.reshape(comm.size, -1)[comm.rank]
        if out is None:
            return comm.allgather(chunk).reshape(x.shape)
        if out is x and x.flags.carray:
            comm.allgather(chunk, out=x.ravel())
            return x
    try:
        source = local.adopt(x)
        shape = source.data.shape
        chunk = local.flat(source)[_chunk(shape, comm.size, comm.rank)]
        target = None if out is None else local.adopt_out(out, shape, source.data.dtype)
    except Exception as error:
        comm.reject("partial_allgather", error)
    if target is not None and target.data.flags.c_contiguous:
        comm.allgather(chunk, out=local.flat(target))
        return out
    result = comm.allgather(chunk).reshape(shape)
    if target is None:
        return arrays.present(result, source, source.form)
    target.memory.copy(target.data, result)
    return out
