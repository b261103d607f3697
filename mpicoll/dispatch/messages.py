"""Sending and receiving arrays and objects: all that the compiled calls leave to Python."""

import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, dtypes
from ..arrays import CPU, Operand
from ..collectives import Shape, as_integer, as_rank
from ..errors import MismatchError, MpicollError
from ..kernels.registry import Backends
from ..transport.cores import Core, Front, miss
from ..transport.layouts import FORM, OFFER, PICKLE
from ..transport.mailbox import Restraint
from ..transport.ring import serve
from ..transport.transfers import (
    ANY,
    ANY_ARRAY,
    ANYTHING,
    DONE,
    LARGEST_TAG,
    MISFIT,
    PROBE,
    RECEIVE,
    SEND,
    WITHDRAWN,
    Transfer,
)
from ..transport.waiting import Backoff
from .envelopes import Contents, Description, Offer, Post, contents_of
from .progress import MessageWork, progress_thread
from .stream import Stream
from .work import Work

_POLL_TURN_NANOSECONDS = 1_000_000
_POLL_DRAIN_PERIOD = 0.25
_PARCEL_TIME = 0.05

Check = Callable[[dtypes.DType, Shape], str | None]
"""What is wrong with a message of this dtype and shape, if anything."""


class _Origin(NamedTuple):
    source: int
    tag: int


class Status(_Origin):
    """Where a waiting message is from, as the pair `(source, tag)`, and what it holds."""

    _transfer: Any
    _description: Description | None = None

    @property
    def shape(self) -> Shape | None:
        """The array's shape, or None for a message from `send_object`."""
        return None if (contents := self._contents()) is None else contents.shape

    @property
    def dtype(self) -> dtypes.DType | None:
        """The array's dtype, or None for a message from `send_object`."""
        return None if (contents := self._contents()) is None else contents.dtype

    def _contents(self) -> Contents | None:
        probe = self._transfer
        if probe.layout == PICKLE:
            return None
        return contents_of(probe.layout, probe.nbytes, self._description)

    def __getstate__(self) -> dict[str, Any]:
        plain = Transfer()
        plain.layout, plain.nbytes = self._transfer.layout, self._transfer.nbytes
        return vars(self) | {"_transfer": plain}


class Messages:
    """A ring's point-to-point calls. Each checks all its arguments before it posts anything."""

    def __init__(self, stream: Stream, backends: Backends) -> None:
        self.stream, self.backends = stream, backends
        self.plug_in_turn = threading.Lock()
        self.ring = stream.ring
        self.post = Post(stream.ring)
        self.core: Core | None = None
        # Until the first message has made the engine, the compiled calls know nothing.
        self.try_arrays = self.try_pickles = self.try_probe = self.try_wait = miss
        self.try_done = miss
        self._drained_at = 0.0
        stream.ring.mailbox.is_ready = True

    def exchange(
        self,
        x: Any,
        dest: Any,
        source: Any,
        tag: Any,
        out: Any,
        like: Any,
        is_async: bool,
        check: Check | None = None,
    ) -> Any:
        """Send `x` to `dest` and receive from `source`, skipping a half that has no peer."""
        self._open()
        to, origin = self._peer("dest", dest), self._peer("source", source)
        tag = self._tag(tag, wildcard=to is None)
        sent = None if to is None else arrays.adopt(x)
        target = None if out is None or origin is None else arrays.adopt_out(out)
        model = sent if like is None else arrays.adopt(like, "like")
        place = target or model
        on_device = any(each is not None and each.device != CPU for each in (sent, place))
        receive = None
        if origin is not None:
            # The engine compares a message with `out` by itself, but cannot ask `check`.
            if target is None or check is not None:
                receive = self.post.transfer(RECEIVE, origin, tag, ANY_ARRAY)
            else:
                receive = self.post.receiving_into(origin, tag, target, target.device == CPU)
            if target is not None:
                receive.out, receive.result = target.data, out
            elif model is not None and model.wrap is not None:
                receive.wrap = model.wrap
            receive.watched = on_device or bool(check) or not (target is None or receive.placed)
        finish = partial(self.result, place=place, check=check)
        if on_device and not is_async:
            return self._meet(sent and (_apart(sent, target), to, tag), receive, place, check)
        if sent is not None and to is not None:
            send = self.post.sending_array(to, tag, _apart(sent, target))
            if receive is not None:
                receive.sibling, send.watched = send, receive.watched
        result = self._run(receive or (None if sent is None else send), is_async, finish)
        if on_device and place is not None:
            result.memory = place.memory
        return result

    def send_pickle(self, data: bytes, dest: Any, tag: Any, is_async: bool) -> Any:
        self._open()
        to, tag = self._peer("dest", dest), self._tag(tag)
        return self._run(None if to is None else self.post.sending(to, tag, PICKLE, data), is_async)

    def recv_object(self, source: Any, tag: Any, is_async: bool) -> Any:
        self._open()
        origin, tag = self._peer("source", source), self._tag(tag, wildcard=True)
        receive = None if origin is None else self.post.transfer(RECEIVE, origin, tag, PICKLE)
        return self._run(receive, is_async)

    def swap_objects(self, value: Any, ranks: list[int], own_tag: int) -> list[Any]:
        """Give `value` to each of `ranks`, and get theirs."""
        self._open()
        post, data = self.post, pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        sends = [post.start(post.sending(rank, own_tag, PICKLE, data)) for rank in ranks]
        theirs = [self.resume(post.listen(rank, own_tag)) for rank in ranks]
        for send in sends:
            post.complete(send)
        return theirs

    def probe(self, source: Any, tag: Any, block: bool) -> Status | None:
        core = self._open()
        origin, tag = self._peer("source", source), self._tag(tag, wildcard=True)
        if origin is None:
            return None
        probe = self.post.transfer(PROBE, origin, tag, ANYTHING)
        try:
            self.post.start(probe)
            if not block:
                self._poll(core, probe)
        finally:
            if not block:
                core.withdraw(probe)
        return self.resume(probe) if block or probe.stage == DONE else None

    def resume(self, transfer: Transfer) -> Any:
        """Finish a blocking call that has been posted."""
        return self.result(self.post.complete(transfer))

    def result(
        self, transfer: Transfer, place: Operand | None = None, check: Check | None = None
    ) -> Any:
        """Of a call that has ended. A new array goes beside `place`, or else on the host."""
        if transfer.kind == SEND:
            return None
        if transfer.stage == WITHDRAWN:
            raise MpicollError("the receive was cancelled")
        if transfer.kind == PROBE:
            status = Status(transfer.peer, transfer.tag)
            status._transfer, status._description = transfer, self.post.description(transfer)
            return status
        if transfer.stage == MISFIT or check is not None or transfer.layout & FORM == OFFER:
            self.vet(transfer, check)
        if transfer.layout & FORM == OFFER:
            return self._deliver(transfer, self._decline(transfer), place)
        return self._deliver(transfer, transfer, place)

    def vet(self, receive: Transfer, check: Check | None) -> None:
        """Raise if the message is not the one wanted, and leave it to be received."""
        out, advice = receive.out, None
        if receive.layout == PICKLE:
            found, advice = "a Python object", "use recv_object"
        else:
            found = str(contents := self.post.contents(receive))
            if out is not None and (dtypes.native(out.dtype), out.shape) != contents:
                advice = f"out is {out.dtype} {out.shape}"
            elif out is not None:
                described, own = self.post.description(receive), arrays.adopt(receive.result).unit
                if (unit := described and described[2]) != own:
                    found += f" in {unit or 'no unit'}"
                    advice = f"out is in {own or 'no unit'}"
            advice = "use recv" if receive.stage == MISFIT and out is None else advice
            advice = advice or (check and check(*contents))
        if advice or receive.stage == MISFIT:
            if receive.stage == DONE:
                self.post.put_back(receive)
            raise MismatchError(
                f"{'recv_object' if advice == 'use recv' else 'recv'} on "
                f"{self.ring.name(self.ring.rank)}: the message from "
                f"{self.ring.name(receive.peer)} with tag {receive.tag} is {found}; "
                f"{advice}. The message is still there to be received"
            )

    def under_way(self) -> list[Work[Any]]:
        """The asynchronous calls on messages that have not ended."""
        if self.core is None:
            return list(self.stream.messages)
        owners = [transfer.owner for transfer in self.ring.mailbox.transfers()]
        works = dict.fromkeys([*owners, *self.core.ended, *tuple(self.stream.messages)])
        return [work for work in works if work is not None and not work._finished]

    def conclude_ended(self) -> bool:
        """Finish the watched works whose transfers have ended. Returns whether there were any."""
        ended = [] if self.core is None else self.core.ended
        count = len(ended)
        with suppress(IndexError):  # Another thread has taken the last.
            for _ in range(count):
                if (work := ended[0]) is not None:
                    self.stream.messages[work] = None  # So that `under_way` never misses it.
                with suppress(ValueError):
                    ended.remove(work)
                if work is not None:
                    work._watch()
        return count > 0

    def arm(self) -> None:
        progress_thread.look_after(self)

    def _open(self) -> Core:
        self.ring.check()
        if (core := self.core) is None:
            core = self.core = self.ring.mailbox.core
            tables = arrays.adapters, self.post.described
            core.serve_calls(Front(self, MessageWork, Status, *tables, self.resume, self.arm))
            self.try_arrays, self.try_pickles = core.exchange, core.exchange_pickles
            self.try_probe, self.try_wait = core.probe, core.plain_result
            self.try_done = core.is_plainly_done
        return core

    def _run(self, transfer: Transfer | None, is_async: bool, finish: Any = None) -> Any:
        if transfer is None:
            return MessageWork.of_nothing(self) if is_async else None
        core = self.ring.mailbox.core
        if core.is_interrupted and transfer.kind == SEND and not is_async:
            # The engine cannot go on until this returns, so a copy goes in the background.
            copy = self.post.sending(
                transfer.peer, transfer.tag, transfer.layout, transfer.data.copy()
            )
            MessageWork.begin(self, copy, None)
            return None
        if is_async:
            return MessageWork.begin(self, transfer, finish)
        result = (finish or self.result)(self.post.complete(transfer, is_new=True))
        if core.box.parcels:
            self._see_off_parcels(core)
        return result

    def _see_off_parcels(self, core: Core) -> None:
        """MPI may need more calls to send them, and the program may not make any for long."""
        if self.stream.threaded:
            if not core.box.is_armed:
                self.arm()
            return
        backoff = Backoff()
        while core.box.parcels and backoff.waited < _PARCEL_TIME:
            backoff.idle("send")

    def _poll(self, core: Core, probe: Transfer) -> None:
        """A loop of such probes may be a wait, so now and then it holds no sender back."""
        drains = time.monotonic() - self._drained_at >= _POLL_DRAIN_PERIOD
        if drains:
            self._drained_at = time.monotonic()
        core.advance(probe, 0)  # Some MPI libraries show a message only to a second look.
        while probe.stage != DONE and core.advance(probe, 0):
            pass
        if probe.stage != DONE:
            serve("probe" if drains else Restraint("probe"))
            self.ring.check()
            core.box.next_turn = time.monotonic_ns() + _POLL_TURN_NANOSECONDS

    def _deliver(self, receive: Transfer, carrier: Transfer, place: Operand | None) -> Any:
        """The result of `receive`, whose bytes have come with `carrier`."""
        if receive.out is not None:
            if carrier.data is not None:
                copy = np.copyto if place is None else place.memory.copy
                copy(receive.out, self.post.array(carrier))
        elif receive.result is None:
            if carrier.layout == PICKLE:
                made = pickle.loads(carrier.data)
            else:
                made = np.asarray(self.post.array(carrier), order="C")
                if place is not None and place.device != CPU:
                    made = place.memory.from_host(made)
                made = arrays.present(made, Operand(None, wrap=receive.wrap), carrier.layout & FORM)
            receive.result = made
        return receive.result

    def _decline(self, offered: Transfer) -> Transfer:
        """Have the data come through the host. The sender is waiting to do just that."""
        post, offer = self.post, Offer.unpack(offered.data)
        data = post.listen(offered.peer, offer.data_tag)
        post.complete(post.signal(offered.peer, offer.answer_tag, False))
        return post.complete(data)

    def _meet(
        self, sending: Any, receive: Transfer | None, place: Operand | None, check: Check | None
    ) -> Any:
        """A blocking call may wait for its peers, which lets device arrays avoid the host."""
        from .device.messages import Rendezvous

        meeting = Rendezvous(self, partial(self.vet, check=check))
        meeting.run(sending, receive, place)
        if receive is None:
            return None
        if meeting.received is None:
            return self._deliver(receive, meeting.sequel or receive, place)
        if receive.out is not None:
            return receive.result
        return arrays.present(meeting.received, place, arrays.ARRAY)

    def _peer(self, name: str, value: Any) -> int | None:
        """A rank, ANY as a source, or None."""
        if value is None:
            return None
        rank, MPI = as_integer(name, value), self.ring.family.MPI
        if rank == -1 and rank in (MPI.PROC_NULL, MPI.ANY_SOURCE):
            meaning = (
                ("PROC_NULL", None) if rank == MPI.PROC_NULL else ("ANY_SOURCE", "mpicoll.ANY")
            )
            raise ValueError(
                f"{name} -1 is not a rank of this ring; expected 0 to {self.ring.size - 1}. This "
                "MPI's {} is -1, but so is rank - 1 on rank 0; pass {} instead".format(*meaning)
            )
        if rank == MPI.PROC_NULL:
            return None
        if name == "source" and rank in (ANY, MPI.ANY_SOURCE):
            return ANY
        return as_rank(name, rank, self.ring.size)

    def _tag(self, tag: Any, wildcard: bool = False) -> int:
        tag = as_integer("tag", tag)
        if wildcard and tag in (ANY, self.ring.family.MPI.ANY_TAG):
            return ANY
        if not 0 <= tag <= LARGEST_TAG:
            shown = "ANY" if tag == ANY else tag
            raise ValueError(f"tag must be from 0 to 2**63 - 1, or ANY to receive; got {shown}")
        return tag


def _apart(sent: Operand, target: Operand | None) -> Operand:
    """`sent`, or a copy where receiving into `target` would change it."""
    if target is None or target.device != CPU or sent.device != CPU:
        return sent
    overlaps = np.may_share_memory(sent.data, target.data)
    return sent._replace(data=sent.data.copy()) if overlaps else sent
