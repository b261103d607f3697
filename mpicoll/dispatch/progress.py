"""Asynchronous sends and receives, and the one thread that moves those of all rings."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..errors import MpicollError
from ..transport.cores import MISS, attended
from ..transport.mailbox import Restraint
from ..transport.message_wait import MessageWait, unfinished
from ..transport.pace import IDLE_SHARE, Pace, Thrift
from ..transport.ring import drive_mpi, serve
from ..transport.threads import Worker
from ..transport.transfers import (
    ANY,
    BASE_ALLOWANCE,
    DONE,
    MISFIT,
    POSTED,
    RECEIVE,
    SEND,
    WITHDRAWN,
    Transfer,
)
from ..transport.waiting import Backoff, yield_core
from .work import WAITING, Work

_CHECK_PERIOD = 0.05
_SHORTEST_NAP, _TICK, _LONGEST_NAP = 30e-6, 1e-3, 10e-3
_NAP_SHARE = 32
"""A nap lasts this fraction of the time for which nothing has happened."""


class MessageWork(Work[Any]):
    """Compiled code makes these by setting the two slots, and the engine ends the transfer.

    Unless that is watched, nothing else happens until the program asks.
    """

    __slots__ = ("_messages", "_transfer")
    _messages: Any
    _transfer: Transfer
    _is_polled = True
    _finisher: Callable[[Transfer], Any] | None = None
    _wait: MessageWait | None = None
    _waiters = 0

    def __init__(self, messages: Any, transfer: Transfer) -> None:
        self._messages, self._transfer = messages, transfer

    @classmethod
    def begin(cls, messages: Any, transfer: Transfer, finisher: Any) -> "MessageWork":
        work = transfer.owner = cls(messages, transfer)
        work._finisher = finisher
        if transfer.sibling is not None:
            transfer.sibling.owner = work
        messages.post.start(transfer)
        if not messages.core.box.is_armed:
            messages.arm()
        return work

    @classmethod
    def of_nothing(cls, messages: Any) -> "MessageWork":
        transfer = messages.post.transfer(SEND, ANY, ANY, 0)
        transfer.stage = DONE
        return cls(messages, transfer)

    @property
    def _stream(self) -> Any:  # type: ignore[override]
        return self._messages.stream

    @property
    def source(self) -> int | None:
        return self._transfer.peer if self._has_message() else None

    @property
    def tag(self) -> int | None:
        return self._transfer.tag if self._has_message() else None

    @property
    def is_unanswered(self) -> bool:
        """Whether all that it waits for is a message that has not begun to arrive."""
        transfer = self._transfer
        is_sending = transfer.sibling is not None and transfer.sibling.stage < DONE
        return transfer.kind == RECEIVE and transfer.stage == POSTED and not is_sending

    def wait(self, timeout: float | None = None) -> Any:
        if timeout is None and (result := self._messages.try_wait(self._transfer)) is not MISS:
            return result
        return super().wait(timeout)

    def done(self) -> bool:
        if self._is_over():
            return True
        stream = self._stream
        stream.check_process()
        # The progress thread hears notices and keeps the timeout.
        if stream.threaded and not self._messages.core.box.is_shut:
            self._nudge()
        else:
            serve(WAITING)
            self._advance()
        if not self._is_over():
            self._poll()
        return self._is_over()

    def cancel(self) -> bool:
        self._stream.check_process()
        self._messages.core.withdraw(self._transfer)
        self._poll()
        return self._transfer.stage == WITHDRAWN

    def give_up(self) -> None:
        """End a receive that is unanswered as its ring closes."""
        if self._messages.core.withdraw(self._transfer):
            self._end(MpicollError("the ring was closed before the message came"), is_seen=True)

    def _has_message(self) -> bool:
        return self._transfer.kind == RECEIVE and self._transfer.stage in (DONE, MISFIT)

    def _watch(self) -> None:
        transfer = self._transfer
        if transfer.stage < DONE:  # Else `done` may have said so, and must not take it back.
            transfer.watched = 1
        if transfer.sibling is not None:
            transfer.sibling.watched = 1
        self._stream.messages[self] = None
        self._poll()
        if not self._finished:
            progress_thread.hurry()

    def _poll(self) -> None:
        if self._finished:
            self._stream.messages.pop(self, None)
        elif unfinished(self._transfer) is None:
            self._end()

    def _await_end(self) -> None:
        if (core := self._messages.core).spins:
            core.wait(self._transfer)
        if not self._is_over():
            self._complete()

    def _is_over(self) -> bool:
        if self._messages.try_done(transfer := self._transfer) is True:
            return True
        # In this order, as a match in another thread can make it watched.
        is_plainly_done = transfer.stage == DONE and not transfer.watched
        # Another thread may keep `cancel` from ending the call for a moment.
        has_ended = is_plainly_done or transfer.stage == WITHDRAWN
        return (has_ended and unfinished(transfer) is None) or self._finished

    def _nudge(self) -> None:
        if (awaited := unfinished(self._transfer)) is None:
            return
        core, wait = self._messages.core, self._wait
        moved = core.advance(awaited, BASE_ALLOWANCE if wait is None else wait.allowance)
        if wait is not None and core.box.refused:
            wait.note_refusal(core.ring.mailbox)
        if not moved and core.ring.family.crowded:
            yield_core()

    def _advance(self) -> None:
        if not self._finished:
            self._nudge()
        self._check()
        if not self._stream.threaded:
            self._messages.conclude_ended()

    def _check(self) -> None:
        """End the call if it is done, or if waiting for it is in vain."""
        if self._finished or self._waiters or unfinished(self._transfer) is None:
            return self._poll()
        # Whoever holds the lock is doing the same, and may be waiting for this thread to call MPI.
        if not (lock := self._lock()).acquire(False):
            return None
        try:
            wait = self._wait = self._wait or MessageWait(self._stream.ring, self._transfer)
            wait.has_moved()
            wait.check()
        except Exception as error:
            if unfinished(self._transfer) is not None:  # Else the program may have its result.
                self._end(error)
        finally:
            lock.release()
        return self._poll()  # For a thread that found the lock taken, and so did not end it.

    def _complete(self) -> None:
        self._stream.check_process()
        if unfinished(self._transfer) is not None:
            try:
                self._waiters += 1
                MessageWait(self._stream.ring, self._transfer).complete()
            except Exception as error:
                if not self._stream.ring.broken and not self._stream.ring.leaving:
                    raise  # Not the call's own, such as a signal handler's.
                self._end(error)
            finally:
                self._waiters -= 1
        self._poll()
        if not self._stream.threaded:
            self._messages.conclude_ended()
        if not self._finished:  # Another thread is making the result.
            backoff = Backoff()
            while not self._finished:
                backoff.idle(WAITING, self._poll)

    def _lock(self) -> Any:
        return vars(self).setdefault("_own_lock", threading.RLock())

    def _end(self, error: Exception | None = None, is_seen: bool = False) -> None:
        """Once only: give the call `error`, or else the result of its transfer."""
        transfer, messages, result = self._transfer, self._messages, None
        if not (lock := self._lock()).acquire(False):
            return
        try:
            if self._finished or "_is_ending" in vars(self):
                return
            self._is_ending = True
            if error is None:
                is_seen = transfer.stage == WITHDRAWN
                try:
                    result = (self._finisher or messages.result)(transfer)
                except Exception as raised:
                    error = raised
            else:
                # A receive that nobody answers is no reason to fail at the very end.
                is_seen |= self._stream.ring.leaving and self.is_unanswered
                transfer.watched = 1  # So that only the error is given from now on.
                messages.core.withdraw(transfer)
                for half in filter(None, (transfer, transfer.sibling)):
                    half.owner = None
            if self._wait is not None:
                self._wait.end_chase()
            self._finisher = self._wait = None
            self._finish(result, error, is_seen)
        finally:
            vars(self).pop("_is_ending", None)
            if self._finished:
                self._stream.messages.pop(self, None)
            lock.release()


class ProgressThread:
    """It looks at its rings between naps, so a call need not wake it, and it never spins.

    It leaves a ring alone while the program is moving that ring's messages itself. Short messages
    on one host hold nobody up, and each look takes a core from the program, so those get few looks.
    """

    def __init__(self) -> None:
        self._passes: dict[Any, int] = {}
        """For each ring's Messages, how many passes had been made at the last look."""
        self._worker = Worker("mpicoll messages", self._run)
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._active = self._hauled = 0.0
        self._left_alone = 0.0
        """Since when the program has not moved its messages, other than from a long wait."""
        self._hauls = 0
        self._nap = 0.0
        self._is_awaited = False
        self._thrift = Thrift(IDLE_SHARE)

    def look_after(self, messages: Any) -> None:
        messages.core.box.is_armed = 1
        if messages.stream.threaded:
            self._passes[messages] = -1
            if (core := messages.core).spins:
                attended.append((core.attend, core))
            self._worker.wake()

    def hurry(self) -> None:
        """Someone may be waiting for this thread, with a callback."""
        self._active, self._is_awaited = time.monotonic(), True
        if self._nap > _TICK / 4 and self._alarm.locked():
            with suppress(RuntimeError):  # Another thread rang first.
                self._alarm.release()

    def stop(self) -> None:
        """For the end of the process, when no message is under way."""
        self._passes.clear()
        self._worker.stop()
        attended.clear()

    def _run(self) -> None:
        checks, restraint = Pace(_CHECK_PERIOD), Restraint("the background")
        in_use = time.monotonic()
        while self._passes:
            is_needed = moved = uses_mpi = False
            is_served = Backoff.main_sleeps  # It looks at all rings whenever it wakes.
            for messages, passes in tuple(self._passes.items()):
                box = messages.core.box
                if box.passes != passes:
                    in_use = time.monotonic()
                    if not is_served:
                        self._left_alone = in_use
                elif not is_served and (box.under_way or box.parcels):
                    is_needed = True
                    uses_mpi |= bool(box.has_remote and box.active_count)
            if is_needed:
                # An error here has broken a ring, and its works will raise it.
                with suppress(Exception):
                    activity = "the background" if self._is_awaited else restraint
                    moved = serve(activity) | (uses_mpi and drive_mpi())
            for messages in tuple(self._passes):
                moved |= messages.conclude_ended()
            if (began := checks.begin()) is not None:
                self._check(restraint, is_quiet=time.monotonic() - in_use >= _CHECK_PERIOD)
                checks.end(began)
            for messages in tuple(self._passes):
                self._passes[messages] = messages.core.box.passes
            now = time.monotonic()
            self._note_hauls(in_use)
            if moved:
                self._active = now
            else:
                self._rest(now, is_needed, is_served)

    def _rest(self, now: float, is_needed: bool, is_served: bool) -> None:
        tick = min(max((now - self._hauled) / _NAP_SHARE, _TICK), _LONGEST_NAP)
        soonest = max((now - self._active) / _NAP_SHARE, _SHORTEST_NAP)
        nap = min(soonest, _CHECK_PERIOD if is_served else tick)
        rest = nap if is_needed else max(nap, tick)
        rest = max(rest, self._thrift.least_rest(max(self._active, self._left_alone)))
        self._nap = rest if rest > _TICK else nap
        self._alarm.acquire(timeout=rest)

    def _note_hauls(self, in_use: float) -> None:
        boxes = [messages.core.box for messages in tuple(self._passes)]
        hauls = sum([box.hauls for box in boxes])
        if hauls != self._hauls or self._is_awaited or any([box.has_remote for box in boxes]):
            self._hauls, self._hauled = hauls, in_use

    def _check(self, restraint: Restraint, is_quiet: bool) -> None:
        """Keep the timeouts, and stop looking after rings that have nothing under way."""
        self._is_awaited = False
        if not Backoff.main_sleeps:
            with suppress(Exception):
                serve(restraint)
        for messages in tuple(self._passes):
            box = messages.core.box
            for work in messages.under_way():
                if isinstance(work, MessageWork):
                    work._check()
                    self._is_awaited |= bool(work._callbacks)
            if (is_quiet or box.is_shut) and not _is_busy(messages):
                self._passes.pop(messages, None)
                for entry in [each for each in tuple(attended) if each[1] is messages.core]:
                    attended.remove(entry)
                box.is_armed = 0
                if _is_busy(messages):  # A call has come meanwhile, and may have found it armed.
                    self.look_after(messages)


def _is_busy(messages: Any) -> bool:
    box = messages.core.box
    is_moving = not box.is_shut and (box.under_way or box.parcels)
    return bool(is_moving or messages.under_way() or messages.core.ended)


progress_thread = ProgressThread()
