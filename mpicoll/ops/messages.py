"""Operators that send arrays to one peer and receive them from one."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .. import arrays
from ..collectives import UNKNOWN, Shape, as_integer, as_rank
from ..communicator import Communicator, by_id
from ..dispatch.work import CombinedWork, Work
from ..dtypes import DType
from ..errors import MismatchError
from ..transport.transfers import LARGEST_TAG
from . import local
from .attributes import as_dtype, as_shape, fits, naming, ring
from .declarations import Arguments, declare
from .queueing import LISTS, result_of

held_sends: dict[Work[Any], tuple[Communicator, int]] = {}
"""Sends that wait on a ring's stream for their input, which later ones must not overtake."""

_NOT_ARRAYS = (Work, *LISTS)
_TAG = "tag"


class Expected:
    """What `out_shape` and `dtype` say of an array. Either may be None, and a length -1."""

    def __init__(self, shape: Shape | None, dtype: DType | None) -> None:
        self.shape, self.dtype = shape, dtype
        self.is_complete = shape is not None and UNKNOWN not in shape and dtype is not None

    def objection(self, dtype: DType, shape: Shape) -> str | None:
        """Why an array of `dtype` and `shape` is not what is expected, if it is not."""
        if self.dtype is not None and dtype != self.dtype:
            return f"expected dtype {self.dtype}"
        if self.shape is not None and not fits(shape, self.shape):
            return f"expected shape {self.shape}"
        return None

    def check_out(self, out: Any) -> arrays.Operand:
        """View `out`, which must be as expected."""
        target = local.adopt_out(out, None, self.dtype)
        if self.shape is not None and not fits(target.data.shape, self.shape):
            raise ValueError(f"out has shape {target.data.shape}, but out_shape is {self.shape}")
        return target


@lru_cache(maxsize=256)
def _expected(out_shape: Any, dtype: Any) -> Expected:
    shape = None if out_shape is None else as_shape("out_shape", out_shape)
    return Expected(shape, None if dtype is None else as_dtype(dtype))


def expected(out_shape: Any, dtype: Any) -> Expected:
    """What the attributes say, from those of an earlier call where they are the same."""
    try:
        return _expected(tuple(out_shape) if type(out_shape) is list else out_shape, dtype)
    except TypeError:  # Unhashable, or wrong.
        return _expected.__wrapped__(out_shape, dtype)


def ring_to(name: str, ring_id: Any, peer: Any) -> Communicator:
    """The ring, which must have `peer`: -1 and None mean something else to the communicator."""
    try:
        if type(peer) is int and 0 <= peer < (comm := by_id[ring_id]).size:
            return comm
    except (KeyError, TypeError):
        pass
    comm = ring(name, ring_id)
    try:
        as_rank("peer", peer, comm.size)
    except (TypeError, ValueError) as error:
        raise naming(name, error) from None
    return comm


def send(
    name: str,
    comm: Communicator,
    x: Any,
    peer: int,
    blocking: bool,
    messages_of: Callable[[Any], Sequence[Any]],
    tag: int = 0,
) -> Any:
    """Send `messages_of(the result of x)`, after all that was sent to `peer` before."""

    def checked() -> Sequence[Any]:
        ready = result_of(x)
        try:
            return messages_of(ready)
        except (TypeError, ValueError) as error:
            raise naming(name, error) from None

    def run() -> None:
        for message in checked():
            comm.send(message, peer, tag=tag)

    earlier = [work for work, route in tuple(held_sends.items()) if route == (comm, peer)]
    if blocking:
        for work in earlier:
            work.wait()
        return run()
    inputs = x if isinstance(x, LISTS) else [x]
    if earlier or any(isinstance(each, Work) and not each.done() for each in inputs):
        held_sends[work := comm.enqueue(run, *inputs)] = comm, peer
        work.add_done_callback(held_sends.pop)
        return work
    parts = [comm.send(message, peer, tag=tag, async_op=True) for message in checked()]
    return _combined(comm, parts, lambda results: None)


def receive(
    comm: Communicator,
    peer: int,
    blocking: bool,
    wanted: Expected,
    out: Any,
    like: Any,
    finish: Callable[[Any], Any],
    tag: int = 0,
) -> Any:
    """`finish(the next message)`, which must be as `wanted`, and stays queued if it is not."""
    check = None if wanted.shape is wanted.dtype is None else wanted.objection
    if check and blocking and (room := _room_for(comm, peer, tag, wanted, like)) is not None:
        try:
            comm.recv(peer, tag=tag, out=room)
        except MismatchError:
            pass  # The message is still there, and the check says what is wrong with it.
        else:
            return finish(room)
    part = comm.recv(peer, tag=tag, out=out, like=like, check=check, async_op=not blocking)
    return finish(part) if blocking else CombinedWork([part], lambda results: finish(*results))


def _room_for(comm: Communicator, peer: int, tag: int, wanted: Expected, like: Any) -> Any:
    """An `out` that takes only a message as `wanted`, which is far quicker than a check; or None.

    Unless `wanted` is complete, it waits for the message.
    """
    shape, dtype = wanted.shape, wanted.dtype
    if not wanted.is_complete:
        status = comm.probe(peer, tag=tag)
        shape, dtype = status.shape, status.dtype
    # A message without axes may be a scalar, which has to come as one.
    if not shape or dtype is None or (not wanted.is_complete and wanted.objection(dtype, shape)):
        return None
    if like is None:
        return np.empty(shape, dtype)
    adapter = arrays.adapters.get(type(like))
    if adapter and adapter.wrap and adapter.will_write and not arrays.is_on_device(like):
        return adapter.wrap(np.empty(shape, dtype))
    return None


def _combined(comm: Communicator, parts: list[Any], finish: Callable[[list[Any]], Any]) -> Any:
    """One Work for `finish(the results of parts)`, of which there may be none."""
    return CombinedWork(
        parts or [comm.recv(None, async_op=True)], lambda r: finish(r[: len(parts)])
    )


def _message_tag(name: str, tag: Any, number: Any) -> int:
    """Ascend's `srTag` pairs a send with a receive. Its `tag` only names the operator."""
    try:
        if not isinstance(tag, str):
            raise TypeError(f"tag must be a string, got {tag!r}; messages are matched by srTag")
        if not 0 <= (number := as_integer("srTag", number)) <= LARGEST_TAG:
            raise ValueError(f"srTag must be from 0 to 2**63 - 1, got {number}")
    except (TypeError, ValueError) as error:
        raise naming(name, error) from None
    return number


def _items(x: Any) -> Sequence[Any]:
    if not isinstance(x, LISTS):
        return [x]
    for i, item in enumerate(x):  # All are checked before any is sent.
        arrays.adopt(item, f"x[{i}]")
    return x


def no_shape(arguments: Arguments) -> None:
    """The shape rule of an operator without a result."""


@declare(no_shape, outputs=())
def send_v2(
    x: Any,
    peer: int = 0,
    ring_id: int = 0,
    dynamic_shape: bool = False,
    use_calc_stream: bool = True,
    tag: str = _TAG,
    srTag: int = 0,
) -> Any:
    """Send `x` to `peer` with its shape and dtype. A list goes as one message an item."""
    comm = ring_to("send_v2", ring_id, peer)
    if tag is not _TAG or srTag != 0:
        srTag = _message_tag("send_v2", tag, srTag)
    if held_sends or isinstance(x, _NOT_ARRAYS):
        return send("send_v2", comm, x, peer, use_calc_stream, _items, srTag)
    return comm.send(x, peer, tag=srTag, async_op=not use_calc_stream)


def _received_shape(arguments: Arguments) -> Shape:
    if arguments["out_shape"] is None:
        raise TypeError("out_shape is needed; -1 stands for a length that only the sender knows")
    shape = expected(arguments["out_shape"], arguments["dtype"]).shape
    assert shape is not None
    return (UNKNOWN,) * len(shape) if arguments["dynamic_shape"] else shape


@declare(_received_shape, inputs=())
def recv_v2(
    peer: int = 0,
    ring_id: int = 0,
    out_shape: Any = None,
    dtype: Any = None,
    dynamic_shape: bool = False,
    use_calc_stream: bool = True,
    out: Any = None,
    like: Any = None,
    tag: str = _TAG,
    srTag: int = 0,
) -> Any:
    """The next array from `peer`, which must have `out_shape` and `dtype` where they are given.

    With `dynamic_shape`, `out_shape` is ignored. A list as `out` takes one message an item.
    """
    comm = ring_to("recv_v2", ring_id, peer)
    if tag is not _TAG or srTag != 0:
        srTag = _message_tag("recv_v2", tag, srTag)
    if dynamic_shape:
        out_shape = None
    if out_shape is None and dtype is None and not isinstance(out, LISTS):
        return comm.recv(peer, tag=srTag, out=out, like=like, async_op=not use_calc_stream)
    try:
        wanted = expected(out_shape, dtype)
        if out is not None:
            for each in out if isinstance(out, LISTS) else [out]:
                wanted.check_out(each)
    except (TypeError, ValueError) as error:
        raise naming("recv_v2", error) from None
    if isinstance(out, LISTS):
        parts = [comm.recv(peer, tag=srTag, out=each, async_op=not use_calc_stream) for each in out]
        return parts if use_calc_stream else _combined(comm, parts, list)
    if out is not None:
        return comm.recv(peer, tag=srTag, out=out, async_op=not use_calc_stream)
    return receive(comm, peer, use_calc_stream, wanted, None, like, lambda array: array, srTag)
