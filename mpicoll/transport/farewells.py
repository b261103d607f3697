"""Learning which ranks have left a ring, and when nothing more can come to it.

In a small ring each rank tells all others. In a large one it tells its neighbours and those that
it has sent messages to, and any other rank that waits for it asks those neighbours. A rank that
has left may stay outside mpicoll for hours, so no news that is waited for has to pass through it.
The ranks then add up, through a tree, how many notices each is to get, which tells it the last.

A process that ends can answer no more. So if the sum is slow to come, those that are ending pool
what they know of who has left, and then tell the rest directly.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .topology import Topology

KINDS = ("left", "watch", "gather", "totals", "rumour", "last word")
_LEFT, _WATCH, _GATHER, _TOTALS, _RUMOUR, _LAST_WORD = KINDS


class Farewell(NamedTuple):
    calls: int
    sent: int
    """The leaver's count of what it has sent to this rank."""
    receiving: bool
    """Whether the rank still has receives posted. If so, a last farewell follows."""
    cause: str | None
    """The kind of exception that made it leave."""


class Farewells:
    """All of a ring's notices pass through here, to be counted."""

    def __init__(self, rank: int, topology: Topology, post: Callable[..., None]) -> None:
        """`post(rank, kind, *content)` sends a notice."""
        self._rank = rank
        self.topology = topology
        self._post = post
        self.left: dict[int, Farewell] = {}
        self._has_left = False
        self._known: dict[int, tuple[Any, ...]] = {}
        """Each farewell as it came, to be passed on."""
        self._watchers: dict[int, set[tuple[int, bool]]] = {}
        self._watched: set[tuple[int, bool]] = set()
        self._owed: dict[int, int] = {}
        """For each rank, the notices that this one has caused to be sent there."""
        self._gathered: dict[int, dict[int, int]] = {}
        self._has_reported = False
        self._expected: int | None = None
        self.heard = 0
        self._rumoured = self._spread = 0
        """A bit for each rank that is known to have left for good, and those passed on so far."""
        self._has_said_last_word = False

    @property
    def are_complete(self) -> bool:
        """Whether all ranks have left for good, and their last notice to this one has come."""
        if self.topology.radix:
            return self._expected is not None and self.heard >= self._expected
        farewells = tuple(self.left.values())
        all_left = self._has_left and len(farewells) == self.topology.size - 1
        return all_left and not any(each.receiving for each in farewells)

    def tell(self, ranks: Iterable[int], kind: str, *content: object) -> None:
        for rank in ranks:
            self._owe(rank)
            self._post(rank, kind, *content)

    def audience(self, partners: Iterable[int]) -> list[int]:
        """Those that get a farewell from this rank, if it has sent messages to `partners`."""
        return sorted({*self.topology.neighbours(self._rank), *partners})

    def say(self, calls: int, sent: dict[int, int], receiving: bool, cause: str | None) -> None:
        """Say farewell. `sent` has a count for each rank that messages have gone to."""
        neighbours = self.topology.neighbours(self._rank) if self.topology.radix else ()
        for rank in self.audience(sent):
            counts = sent if rank in neighbours else {rank: sent.get(rank, 0)}
            self.tell([rank], _LEFT, self._rank, calls, counts, receiving, cause)
        self._has_left = not receiving
        if self.topology.radix:
            self._learn(self._rank, (calls, sent, receiving, cause))
            self._report()

    def watch(self, rank: int) -> None:
        """See to it that the next farewell of `rank` gets here."""
        wanted = rank, rank in self.left
        if not self.topology.radix or self._has_left or wanted in self._watched:
            return
        self._watched.add(wanted)
        if self._rank != rank and self._rank not in (informed := self.topology.neighbours(rank)):
            for each in (rank, *informed):
                self._owe(self._rank)  # Each answers once, if only when `rank` leaves at last.
                self.tell([each], _WATCH, *wanted)

    def spread(self, is_last: bool) -> None:
        """For a rank that has left, and whose process is about to end."""
        if not (self.topology.radix and self._has_left) or self._has_said_last_word:
            return
        known = self._rumoured | 1 << self._rank
        neighbours = self.topology.neighbours(self._rank)
        if is_last:
            self._has_said_last_word = True
            calls, sent, _, cause = self._known[self._rank]
            for rank in set(range(self.topology.size)).difference(neighbours, sent):
                if not known >> rank & 1:
                    self._post(rank, _LAST_WORD, self._rank, calls, {}, False, cause)
        elif known != self._spread:
            self._spread = known
            for rank in neighbours:
                self._post(rank, _RUMOUR, known)

    def is_staying(self, rank: int) -> bool:
        return rank != self._rank and not self._rumoured >> rank & 1

    def hear(self, sender: int, kind: str, *content: Any) -> None:
        """Act on a notice of one of the KINDS."""
        if kind in (_LEFT, _LAST_WORD):
            leaver, calls, sent, receiving, cause = content
            # What is passed on may come after the leaver's own later word.
            if not receiving or leaver not in self.left:
                self.left[leaver] = Farewell(calls, sent.get(self._rank, 0), receiving, cause)
            self._rumoured |= (not receiving) << leaver
            if sender == leaver and self.topology.radix:
                self._learn(leaver, content[1:])
        elif kind == _WATCH:
            self._watchers.setdefault(content[0], set()).add((sender, content[1]))
            self._answer_watchers(content[0])
        elif kind == _RUMOUR:
            self._rumoured |= content[0]
        elif kind == _GATHER:
            self._gathered[sender] = content[0]
            self._report()
        else:
            self._hand_down(content[0])

    @staticmethod
    def counts(kind: str) -> bool:
        """Whether a notice of `kind` adds to `heard`."""
        return kind not in (_GATHER, _TOTALS, _RUMOUR, _LAST_WORD)

    def _owe(self, rank: int) -> None:
        self._owed[rank] = self._owed.get(rank, 0) + 1

    def _learn(self, leaver: int, farewell: tuple[Any, ...]) -> None:
        self._known[leaver] = farewell
        self._answer_watchers(leaver)

    def _answer_watchers(self, leaver: int) -> None:
        if leaver not in self._known:
            return
        calls, sent, receiving, cause = self._known[leaver]
        watchers = self._watchers.get(leaver, set())
        for watcher, wants_last in tuple(watchers):
            if not (receiving and wants_last):
                counts = {watcher: sent.get(watcher, 0)}
                self._post(watcher, _LEFT, leaver, calls, counts, receiving, cause)
                watchers.discard((watcher, wants_last))

    def _report(self) -> None:
        is_last = len(self._gathered) == len(self.topology.children(self._rank))
        if not (self._has_left and is_last) or self._has_reported:
            return
        totals = Counter(self._owed)
        for each in self._gathered.values():
            totals.update(each)
        if (parent := self.topology.parent(self._rank)) is None:
            self._hand_down(totals)
        else:
            self._post(parent, _GATHER, dict(totals))
        self._has_reported = True

    def _hand_down(self, totals: dict[int, int]) -> None:
        children = self.topology.children(self._rank)
        for child, end in zip(children, [*children[1:], self.topology.size], strict=False):
            self._post(child, _TOTALS, {r: n for r, n in totals.items() if child <= r < end})
        self._expected = totals.get(self._rank, 0)
