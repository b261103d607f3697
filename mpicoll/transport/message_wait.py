"""Waiting for a send, a receive or a probe, and deciding meanwhile which senders to hold back."""

import time
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count

from ..errors import MpicollError
from .layouts import PICKLE
from .mailbox import Chase, Mailbox, Restraint
from .ring import Ring
from .transfers import ANY, BASE_ALLOWANCE, DONE, MATCHED, PROBE, SEND, Transfer
from .waiting import Wait

_LAST_WORDS = 0.5
"""Seconds that a message may take to follow its sender's farewell."""
_BUSY_TIME = 1e-3
_CHASE_PERIOD = 2e-3
_DOUBLING_TIME = 2.0
_FULL_TIME = 0.5
_chase_numbers = count()


def unfinished(transfer: Transfer) -> Transfer | None:
    """The first half of a call that has not ended."""
    if transfer.stage < DONE:
        return transfer
    return sibling if (sibling := transfer.sibling) is not None and sibling.stage < DONE else None


class MessageWait(Wait, Restraint):
    """Senders are held back unless a chase shows that this wait may depend on them.

    A chase cannot follow a rank that waits outside mpicoll, so the allowance also grows with time.
    """

    def __init__(self, ring: Ring, transfer: Transfer) -> None:
        # Not a bound method, whose cycle would keep the arrays until the collector comes.
        super().__init__(ring, partial(MessageWait._awaited_ranks, weakref.proxy(self)))
        self._transfer = self._awaited = transfer
        self._steps = -1
        self._chase: int | None = None
        self._chased_at = 0.0
        self._lets_all_in = False
        self._refused_since: float | None = None

    def __str__(self) -> str:
        awaited = self._awaited
        name = {SEND: "send", PROBE: "probe"}.get(awaited.kind, "recv")
        name += "_object" * (awaited.layout == PICKLE)
        peer, tag = ("ANY" if v == ANY else v for v in (awaited.peer, awaited.tag))
        return f"{name}(peer={peer}, tag={tag}) on ring {self.ring.ring_id}"

    def complete(self) -> None:
        """Return when the call has ended. Raises, and breaks the ring, once that is in vain."""
        core = self.ring.mailbox.core
        if core.is_interrupted:
            raise MpicollError(
                "a signal handler or a finalizer waits for a message on a ring whose own code it "
                "has interrupted; use async_op=True"
            )
        try:
            while not self.advance():
                if core.spins or not self.spin(self.ring):
                    self.idle(self)
                    self.check()
                has_other_work = self.since < self._active > time.monotonic() - _BUSY_TIME
                if core.spins and not (self.may_sleep or has_other_work):
                    core.wait(self._transfer)
        finally:
            self.end_chase()

    def advance(self) -> bool:
        """Move this ring's messages. Returns whether the call has ended."""
        advance = self.ring.mailbox.core.advance
        while (awaited := unfinished(self._transfer)) is not None:
            advance(awaited, 0)
            if not self.has_moved():
                break
        return unfinished(self._transfer) is None

    def has_moved(self) -> bool:
        """Note any progress since the last look, which another thread may have made."""
        transfer, mailbox = self._transfer, self.ring.mailbox
        self._awaited = unfinished(transfer) or self._awaited
        steps = mailbox.steps(transfer) + (transfer.stage >= DONE)
        steps += 0 if transfer.sibling is None else mailbox.steps(transfer.sibling)
        before, self._steps = self._steps, steps
        if before in (steps, -1):
            return False
        self.restart()
        self.end_chase()
        self._refused_since = None
        return True

    @property
    def allowance(self) -> int:  # type: ignore[override]
        mailbox, timeout = self.ring.mailbox, self.ring.timeout
        if self._lets_all_in:
            return int(mailbox.core.box.limit)
        if self._refused_since is None:
            return BASE_ALLOWANCE
        period = min(_DOUBLING_TIME, (timeout or _DOUBLING_TIME * 16) / 16)
        return BASE_ALLOWANCE << min(int((time.monotonic() - self._refused_since) / period), 16)

    def note_refusal(self, mailbox: Mailbox) -> None:
        self._refused_since = self._refused_since or time.monotonic()

    def pass_on(self, mailbox: Mailbox, sender: int, sends: bool) -> tuple[int, bool] | None:
        peer, is_send = self._awaited.peer, self._awaited.kind == SEND
        if self._awaited.stage >= MATCHED:
            return None  # Its bytes are on their way.
        if mailbox is not self.ring.mailbox:
            return ANY, is_send
        # Up to the limit a receive takes in all that its source sends, so the two are only slow.
        is_pair = is_send != sends and peer in (sender, ANY)
        return None if is_pair and sender not in mailbox.overflowing() else (peer, is_send)

    def check(self) -> None:
        super().check()
        if self._refused_since is not None:
            try:
                self._look_for_deadlock(time.monotonic() - self._refused_since)
            except BaseException as error:
                self.ring.give_up(error)

    def end_chase(self) -> None:
        if self._chase is not None:
            self.ring.mailbox.chases.pop(self._chase, None)
        self._chase, self._lets_all_in = None, False

    def _look_for_deadlock(self, refused_for: float) -> None:
        ring, mailbox, awaited = self.ring, self.ring.mailbox, self._awaited
        if self._chase is None:
            mailbox.chases[chase := next(_chase_numbers)] = None
            self._chase = chase
        is_circle = mailbox.chases.get(self._chase)
        # The rank at the end of a chase may only just have begun what this one waits for.
        if is_circle is not None and not self._lets_all_in:
            if self.advance() or self._chase is None:
                return
            self._lets_all_in = True
        if refused_for >= _FULL_TIME:
            for rank, nbytes in mailbox.overflowing().items():
                if is_circle or (awaited.kind != SEND and awaited.peer == rank):
                    raise MpicollError(
                        f"{self}: a message of {nbytes} bytes from {ring.name(rank)} is in the "
                        f"way, and would take the messages that no recv asks for past the limit of "
                        f"{mailbox.core.box.limit / 2**30:g} GiB on {ring.name(ring.rank)}; "
                        "receive it first"
                    )
        now = time.monotonic()
        if is_circle is None and now - self._chased_at >= max(_CHASE_PERIOD, refused_for / 4):
            self._chased_at = now
            if awaited.peer in (ANY, ring.rank):  # Any rank, or any thread, may be the one.
                mailbox.chases[self._chase] = False
            else:
                ring.tell_mailbox(awaited.peer, Chase(ring.rank, self._chase, awaited.kind == SEND))

    def _awaited_ranks(self) -> Sequence[int]:
        return self.ring.others if (peer := self._awaited.peer) == ANY else [peer]

    def _gone(self) -> list[int]:
        transfer, ring = self._awaited, self.ring
        ranks = self._awaited_ranks()
        if not ranks or any(rank not in ring.left for rank in ranks):
            return []
        if transfer.kind != SEND:
            if not all(ring.mailbox.is_exhausted(r, ring.left[r].sent) for r in ranks):
                return []
        elif ring.left[transfer.peer].receiving:
            return []
        # The last of the message may have gone just before the farewell, and MPI may tell of it
        # just after.
        if self.advance() or self.waited < _LAST_WORDS or transfer.stage >= MATCHED:
            return []
        return list(ranks)

    def _involved(self) -> Sequence[int]:
        return self._awaited_ranks()

    def _is_here(self, calls: int) -> bool:
        return False
