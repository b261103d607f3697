"""Small calls, which ride on the agreement.

Notes and inputs go up a tree on each host, to its first rank. Those leaders exchange what they know
for ceil(log2 hosts) rounds, and leave the verdict and the result for their hosts. Who talks to whom
never depends on the call, so ranks that disagree still meet.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Protocol

from ..native.programs import AWAIT, CHECK, IN_OUT, IN_X, NOTE_BYTES, SIGNAL, STAMP
from ..native.records import WORD
from .folding import Folder
from .lengths import Amount, Outline
from .routes import Round, Routes
from .tree import Node
from .writer import Buffer, Extent, Spot, Writer, fixed

SLOT_HEADER = NOTE_BYTES + 2 * WORD
"""A slot has a note, a flag and then the payload, so that a tiny one shares their cache line."""
_X, _OUT = Spot(Buffer(IN_X, 0)), Spot(Buffer(IN_OUT, 0))


class Cargo(Protocol):
    """What rides along. The board is where the leader leaves the result."""

    def collect(self, slots: dict[int, Spot], own: Spot) -> None:
        """Take in this rank's input, and what its children have left. A leader owns the board."""

    def deposit(self, own: Spot) -> None:
        """Leave all that for this rank's parent."""

    def pack(self, round: Round, outbox: Spot) -> Amount:
        """Returns the payload's length."""

    def unpack(self, round: Round, inbox: Spot) -> None: ...

    def conclude(self, board: Spot) -> bool:
        """On the leader: complete the board. Returns whether that gave it its own result too."""

    def withdraw(self, board: Spot) -> None:
        """Take this rank's result."""


def most_nodes(routes: Routes) -> int:
    """The most subtrees that this rank passes on at once."""
    placement = routes.placement
    if placement.local_rank:
        return len(routes.tree.cover(placement.branch(placement.rank)))
    return max((len(round.nodes_sent) for round in routes.rounds), default=1)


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

    for child in placement.children:
        hear(notes[child])
    slots = {child: notes[child].plus(SLOT_HEADER) for child in placement.children}
    cargo.collect(slots, own.plus(SLOT_HEADER))
    if placement.local_rank:
        cargo.deposit(own.plus(SLOT_HEADER))
        tell()
        hear(leader)
        cargo.withdraw(board)
        return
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

    def __init__(self, writer: Writer, routes: Routes, call: Outline) -> None:
        placement, tree = routes.placement, routes.tree
        self._writer, self._placement, self._tree, self._call = writer, placement, tree, call
        self._folder = Folder(writer, tree, call)
        self._extent = Extent(call.input_length)
        self._values = {tree.leaf(placement.rank): _X}
        self._wanted = not call.collective.to_root or call.root == placement.rank

    def collect(self, slots: dict[int, Spot], own: Spot) -> None:
        for child, slot in slots.items():
            self._read(self._tree.cover(self._placement.branch(child)), slot)

    def deposit(self, own: Spot) -> None:
        self._write(self._tree.cover(self._placement.branch(self._placement.rank)), own)

    def pack(self, round: Round, outbox: Spot) -> Amount:
        return self._write(round.nodes_sent, outbox)

    def unpack(self, round: Round, inbox: Spot) -> None:
        self._read(round.nodes_received, inbox)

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
            self._writer.copy(board.plus(own.start * itemsize), _OUT, Extent(own.length), itemsize)

    def _write(self, nodes: list[Node], box: Spot) -> Amount:
        length: Amount = 0
        for node in nodes:
            self._folder.fold(node, self._values, self._extent, box.plus(length))
            self._values[node] = box.plus(length)
            length += self._extent.width * self._folder.itemsize(node)
        return length

    def _read(self, nodes: list[Node], box: Spot) -> None:
        for node in nodes:
            self._values[node] = box
            box = box.plus(self._extent.width * self._folder.itemsize(node))


class Parcels:
    """A move's cargo: each sender's input, with every part padded to the longest."""

    def __init__(self, writer: Writer, routes: Routes, call: Outline) -> None:
        placement = routes.placement
        self._writer, self._placement, self._call = writer, placement, call
        order = placement.ranks_on(range(len(placement.hosts)))
        starts = accumulate(map(self._blocks, order), initial=0)
        self._starts = dict(zip(order, starts, strict=False))
        """Where each rank's parcel is on the board, in blocks."""
        self._board = fixed(0)

    @staticmethod
    def board_bytes(call: Outline) -> Amount:
        size, collective = len(call.sends), call.collective
        return call.block * (1 if collective.from_root else size) * (size**collective.splits)

    def collect(self, slots: dict[int, Spot], own: Spot) -> None:
        call, placement, rank = self._call, self._placement, self._placement.rank
        # Any other rank's slot has just its branch's stretch of the board.
        first = self._starts[rank] if placement.local_rank else 0
        self._board = own.plus(call.block * -first)
        parts = call.sends if call.collective.splits else call.sends[call.root :][:1]
        places = enumerate(parts, self._starts[rank])
        runs = ((part.start, call.block * place, part.length) for place, part in places)
        self._writer.copy_runs(_X, self._board, runs)
        for child, slot in slots.items():
            length = call.block * sum(map(self._blocks, placement.branch(child)))
            target = self._board.plus(call.block * self._starts[child])
            self._writer.copy(slot, target, Extent(length), 1)

    def deposit(self, own: Spot) -> None:
        """It is there already."""

    def pack(self, round: Round, outbox: Spot) -> Amount:
        runs = list(self._in_message(round.hosts_sent))
        self._writer.copy_runs(self._board, outbox, runs)
        return sum(length for *_, length in runs)

    def unpack(self, round: Round, inbox: Spot) -> None:
        runs = self._in_message(round.hosts_received)
        self._writer.copy_runs(inbox, self._board, ((at, start, n) for start, at, n in runs))

    def conclude(self, board: Spot) -> bool:
        return False

    def withdraw(self, board: Spot) -> None:
        call = self._call
        own = self._placement.rank if call.collective.splits else 0
        parts = enumerate(call.receives)
        runs = ((call.block * (self._starts[rank] + own), *part) for rank, part in parts)
        self._writer.copy_runs(board, _OUT, runs)

    def _blocks(self, sender: int) -> int:
        collective = self._call.collective
        if collective.from_root and sender != self._call.root:
            return 0
        return self._placement.size if collective.splits else 1

    def _in_message(self, hosts: list[int]) -> Iterator[tuple[Amount, Amount, Amount]]:
        """Where each host's parcels are on the board and in a message, and their length."""
        at, block = 0, self._call.block
        for ranks in (self._placement.hosts[host] for host in hosts):
            count = sum(map(self._blocks, ranks))
            yield block * self._starts[ranks[0]], block * at, block * count
            at += count
