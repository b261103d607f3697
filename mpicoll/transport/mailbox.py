"""A ring's message engine, as the ring and its waits see it. Nothing here blocks."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..errors import MpicollError
from .cores import DRAIN_LIMIT, Core, InterpretedCore
from .transfers import ANY, BASE_ALLOWANCE, NO_MEMORY, SEND, Transfer

__all__ = ["ANY", "DRAIN_LIMIT", "Chase", "Mailbox", "Restraint"]


class Chase(NamedTuple):
    origin: int
    number: int
    sends: bool
    """Whether the rank that it comes from waits in a send."""
    hops: int = 0
    is_sure: bool = True


class Restraint:
    """An activity during which senders are held back. Any other takes in all that comes."""

    allowance = BASE_ALLOWANCE
    """The bytes of unclaimed messages that a ring may take in."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __str__(self) -> str:
        return self._name

    def note_refusal(self, mailbox: "Mailbox") -> None:
        """A message has been held back."""

    def pass_on(self, mailbox: "Mailbox", sender: int, sends: bool) -> tuple[int, bool] | None:
        """Whom this rank is stuck on, if anyone, and whether in a send.

        `sender` waits for this rank, in a send if `sends`.
        """
        return None


class Mailbox:
    """The engine is made when it is first needed, as most rings never carry a message."""

    def __init__(self, ring: Any) -> None:
        self.ring = ring
        self._make: Callable[[], Core] = partial(InterpretedCore, ring)
        self._has_mail: Callable[[], bool] | None = None
        self._made: list[Core] = []
        self._process = os.getpid()
        self._is_shut = False
        self.is_ready = False
        """Whether the ring's backend has started, and so has chosen the engine."""
        self.chases: dict[int, bool | None] = {}
        """For each of this rank's that has come back, whether it went round a whole circle."""

    def use(self, make: Callable[[], Core], has_mail: Callable[[], bool] | None) -> None:
        """Choose the engine. Until `has_mail()`, there is no need of it to take messages in."""
        self._make, self._has_mail = make, has_mail

    @property
    def core(self) -> Core:
        if not self._made:
            self._made.append(self._make())  # Of two threads' cores, both use the first.
            self._made[0].box.is_shut |= self._is_shut
        return self._made[0]

    def progress(self, activity: object) -> bool:
        """Move what can move while this rank does `activity`. Returns whether anything did."""
        if self._is_shut or not self.is_ready:
            return False
        if not self._made and self._has_mail is not None and not self._has_mail():
            return False
        restraint, core = activity if isinstance(activity, Restraint) else None, self.core
        try:
            moved = core.advance(None, restraint.allowance if restraint else core.box.limit)
        except BaseException as error:
            if core.box.is_shut:  # It came in the middle of a step.
                self.ring.fail(error)
            raise
        if core.box.error == NO_MEMORY:
            self.ring.fail(lack := MemoryError("there is no memory for a message"))
            self.ring.disable(MpicollError, str(lack))
        elif core.box.error:
            raise self.ring.family.MPI.Exception(core.box.error)
        if restraint and core.box.refused:
            restraint.note_refusal(self)
        return moved

    def hear(self, activity: object, sender: int, chase: Chase) -> None:
        """Pass on a chase, which finds out whether its origin is waiting for itself.

        It goes from each waiting rank to the one that it waits for. Where that is not one rank of
        this ring, it goes straight back.
        """
        if chase.origin == self.ring.rank:
            if chase.number in self.chases:
                self.chases[chase.number] = chase.is_sure
        elif not isinstance(activity, Restraint):
            self.ring.tell_mailbox(chase.origin, chase._replace(is_sure=False))
        elif onward := activity.pass_on(self, sender, chase.sends):
            rank, sends = onward
            if rank == ANY:
                self.ring.tell_mailbox(chase.origin, chase._replace(is_sure=False))
            elif chase.hops < self.ring.size:
                self.ring.tell_mailbox(rank, chase._replace(sends=sends, hops=chase.hops + 1))

    def steps(self, transfer: Transfer) -> int:
        """A count that grows while `transfer`, or a message that it is behind, gets further."""
        if (rank := transfer.peer) == ANY:
            return self.core.box.pulls
        peer = self.core.peer(rank)
        return peer.pushes if transfer.kind == SEND else peer.pulls

    def sent(self, peer: int) -> int:
        """What `peer` needs, once this rank has left, to ask `is_exhausted`."""
        return self.core.peer(peer).sent if self._made else 0

    def has_heard_from(self, peer: int) -> bool:
        return bool(self._made) and self.core.peer(peer).seen > 0

    def is_exhausted(self, peer: int, sent: int) -> bool:
        """Whether no more messages will begin to come from `peer`, which has left."""
        return self.core.peer(peer).seen >= sent

    def overflowing(self) -> dict[int, int]:
        """By sender, the sizes of the messages that are stuck behind the drain limit."""
        if not self._made or not (box := self.core.box).refused:
            return {}
        sizes = {rank: self.core.peer(rank).refused for rank in range(box.size)}
        return {rank: n for rank, n in sizes.items() if n and box.held + n >= box.limit}

    @property
    def is_full(self) -> bool:
        return bool(self.overflowing())

    def transfers(self) -> list[Transfer]:
        """Those that are under way, or have only just ended."""
        found: list[Transfer] = []
        if self._made and (self.core.box.under_way or self.core.box.spent or self.core.is_in_step):
            self.core.survey(found)
        return found

    def shut(self) -> object:
        """Stop for good. Returns what holds the memory that MPI may still touch."""
        self._is_shut = True
        if not self._made:
            return None
        (core := self.core).box.is_shut = 1
        # The interpreted engine's lock may be held, and Python frees its messages by itself.
        if core.spins and self._process == os.getpid():
            parcels: list[Transfer] = []
            is_in_use = core.clear(parcels)
            return (core, parcels) if is_in_use or parcels else None
        return core if core.is_busy else None

    def stop(self) -> object:
        """`shut`, for a sound ring. MPI goes on with the sends that have ended here."""
        self._is_shut = True
        if not self._made:
            return None
        (core := self.core).box.is_shut = 1
        while core.box.in_mpi:
            time.sleep(0)
        parcels: list[Transfer] = []
        is_in_use = core.clear(parcels)
        for parcel in parcels:
            self.ring.family.finish_later(core.request_of(parcel), parcel.data)
        return core if is_in_use else None
