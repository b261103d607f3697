"""Small calls, which ride on the agreement.

Each rank leaves a note and its input for its host's first rank. Those leaders exchange what they
know for ceil(log2 hosts) rounds, and leave the verdict and the result for their hosts. Who talks to
whom never depends on the call, so ranks that disagree still meet.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Protocol

from ...backend import Call
from ..native.programs import AWAIT, CHECK, IN_OUT, IN_X, NOTE_BYTES, SIGNAL, STAMP
from ..native.records import WORD
from .folding import Folder
from .routes import Round, Routes
from .writer import Buffer, Extent, Spot, Writer, fixed

SLOT_HEADER = NOTE_BYTES + 2 * WORD
"""A slot has a note, a flag and then the payload, so that a tiny one shares their cache line."""
_X, _OUT = Spot(Buffer(IN_X, 0)), Spot(Buffer(IN_OUT, 0))


class Cargo(Protocol):
    """What rides along. The board is where the leader leaves the result."""

    def deposit(self, slot: Spot) -> None:
        """Leave this rank's input for the leader."""

    def collect(self, slots: dict[int, Spot], board: Spot) -> None:
        """On the leader: take in its own input, and what the others have left."""

    def pack(self, round: Round, outbox: Spot) -> int:
        """Returns the payload's length."""

    def unpack(self, round: Round, inbox: Spot) -> None: ...

    def conclude(self, board: Spot) -> bool:
        """On the leader: complete the board. Returns whether that gave it its own result too."""

    def withdraw(self, board: Spot) -> None:
        """Take this rank's result."""


def write(writer: Writer, routes: Routes, cargo: Cargo, capacity: int) -> None:
    """The steps of a call whose every payload fits `capacity`."""
    placement = routes.placement
    notes = {rank: fixed(address) for rank, address in writer.site.slots.items()}
    own, leader = notes[placement.rank], notes[placement.mates[0]]
    board = leader.plus(SLOT_HEADER)

    def tell() -> None:
        if len(notes) > 1:
            writer.mark(STAMP, own)
            writer.mark(SIGNAL, own.plus(NOTE_BYTES))

    def hear(note: Spot) -> None:
        writer.mark(AWAIT, note.plus(NOTE_BYTES))
        writer.mark(CHECK, note)

    if placement.local_rank:
        cargo.deposit(own.plus(SLOT_HEADER))
        tell()
        hear(leader)
        cargo.withdraw(board)
        return
    for mate in placement.mates[1:]:
        hear(notes[mate])
    cargo.collect({mate: notes[mate].plus(SLOT_HEADER) for mate in placement.mates[1:]}, board)
    for round in routes.rounds:
        inbox, outbox = (writer.private(NOTE_BYTES + capacity) for _ in range(2))
        length = cargo.pack(round, outbox.plus(NOTE_BYTES))
        writer.mark(STAMP, outbox)
        writer.send(placement.hosts[round.to][0], outbox, Extent(NOTE_BYTES + length), 1)
        writer.receive(placement.hosts[round.source][0], inbox, Extent(NOTE_BYTES + capacity), 1)
        writer.finish()
        writer.mark(CHECK, inbox)
        cargo.unpack(round, inbox.plus(NOTE_BYTES))
    has_result = cargo.conclude(board)
    tell()
    if not has_result:
        cargo.withdraw(board)


class Partials:
    """A reduction's cargo: the value of each subtree that a host can work out."""

    def __init__(self, writer: Writer, routes: Routes, call: Call) -> None:
        placement, tree = routes.placement, routes.tree
        self._writer, self._placement, self._tree, self._call = writer, placement, tree, call
        self._folder = Folder(writer, tree, call)
        self._extent = Extent(call.block * (placement.size if call.collective.splits else 1))
        self._values = {tree.leaf(placement.rank): _X}
        self._wanted = not call.collective.to_root or call.root == placement.rank

    def deposit(self, slot: Spot) -> None:
        self._writer.copy(_X, slot, self._extent, self._call.dtype.itemsize)

    def collect(self, slots: dict[int, Spot], board: Spot) -> None:
        self._values |= {self._tree.leaf(rank): slot for rank, slot in slots.items()}

    def pack(self, round: Round, outbox: Spot) -> int:
        length = 0
        for node in round.nodes_sent:
            self._folder.fold(node, self._values, self._extent, outbox.plus(length))
            self._values[node] = outbox.plus(length)
            length += self._extent.width * self._folder.itemsize(node)
        return length

    def unpack(self, round: Round, inbox: Spot) -> None:
        for node in round.nodes_received:
            self._values[node] = inbox
            inbox = inbox.plus(self._extent.width * self._folder.itemsize(node))

    def conclude(self, board: Spot) -> bool:
        call, mates = self._call, self._placement.mates
        if call.collective.to_root and call.root not in mates:
            return True
        is_own = self._wanted and not call.collective.splits
        target = _OUT if is_own else board
        twin = board if len(mates) > 1 else target
        self._folder.fold(self._tree.root, self._values, self._extent, target, twin)
        return is_own

    def withdraw(self, board: Spot) -> None:
        if self._wanted:
            itemsize, own = self._call.dtype.itemsize, self._call.sends[self._placement.rank]
            source = board.plus(own.start * itemsize)
            self._writer.copy(source, _OUT, Extent(self._call.block), itemsize)


class Parcels:
    """A move's cargo: each sender's input, with every part padded to the longest."""

    def __init__(self, writer: Writer, routes: Routes, call: Call) -> None:
        placement = routes.placement
        self._writer, self._placement, self._call = writer, placement, call
        self._block = call.block * call.dtype.itemsize
        order = placement.ranks_on(range(len(placement.hosts)))
        lengths = [self._length(rank) for rank in order]
        self._starts = dict(zip(order, accumulate(lengths, initial=0), strict=False))
        self._board = fixed(0)

    @staticmethod
    def board_bytes(call: Call) -> int:
        size, collective = len(call.sends), call.collective
        parts = (1 if collective.from_root else size) * (size if collective.splits else 1)
        return parts * call.block * call.dtype.itemsize

    def deposit(self, slot: Spot) -> None:
        call, itemsize = self._call, self._call.dtype.itemsize
        parts = call.sends if call.collective.splits else [call.sends[call.root]]
        self._copy(
            _X,
            slot,
            (
                (part.start * itemsize, index * self._block, (part.stop - part.start) * itemsize)
                for index, part in enumerate(parts)
            ),
        )

    def collect(self, slots: dict[int, Spot], board: Spot) -> None:
        self._board = board
        self.deposit(board.plus(self._starts[self._placement.rank]))
        for rank, slot in slots.items():
            self._copy(slot, board, [(0, self._starts[rank], self._length(rank))])

    def pack(self, round: Round, outbox: Spot) -> int:
        runs = list(self._in_message(round.hosts_sent))
        self._copy(self._board, outbox, runs)
        return sum(length for *_, length in runs)

    def unpack(self, round: Round, inbox: Spot) -> None:
        runs = self._in_message(round.hosts_received)
        self._copy(inbox, self._board, ((at, start, length) for start, at, length in runs))

    def conclude(self, board: Spot) -> bool:
        return False

    def withdraw(self, board: Spot) -> None:
        call, itemsize = self._call, self._call.dtype.itemsize
        own = self._placement.rank * self._block if call.collective.splits else 0
        self._copy(
            board,
            _OUT,
            (
                (
                    self._starts[rank] + own,
                    part.start * itemsize,
                    (part.stop - part.start) * itemsize,
                )
                for rank, part in enumerate(call.receives)
            ),
        )

    def _length(self, sender: int) -> int:
        collective = self._call.collective
        if collective.from_root and sender != self._call.root:
            return 0
        return self._block * (self._placement.size if collective.splits else 1)

    def _in_message(self, hosts: list[int]) -> Iterator[tuple[int, int, int]]:
        """Where each of the hosts' parcels is on the board and in a message, and its length."""
        at = 0
        for rank in self._placement.ranks_on(hosts):
            yield self._starts[rank], at, (length := self._length(rank))
            at += length

    def _copy(self, source: Spot, target: Spot, runs: Iterable[tuple[int, int, int]]) -> None:
        """Copy each run of (source offset, target offset, length), joining those that touch."""
        joined: list[list[int]] = []
        for origin, destination, length in runs:
            last = joined[-1] if joined else None
            if last and (origin, destination) == (last[0] + last[2], last[1] + last[2]):
                last[2] += length
            elif length:
                joined.append([origin, destination, length])
        for origin, destination, length in joined:
            self._writer.copy(source.plus(origin), target.plus(destination), Extent(length), 1)
