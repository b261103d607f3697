"""How a large call's array is cut into chunks, and a chunk into parts for lanes and hosts.

A lane is one rank on each host. It carries its own range of every chunk across the network.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..native.records import LINE
from .lengths import Amount, Stretch, ceiling, most, quotient, rounded_up
from .routes import Routes
from .writer import Buffer, Extent, Spot


class Span(NamedTuple):
    """A range of a chunk's elements, and the cells that it lies in."""

    start: Amount
    stop: Amount
    cells: range = range(1)

    @property
    def width(self) -> Amount:
        return self.stop - self.start


NO_SPAN = Span(0, 0)
Strip = Callable[[Span], Spot]
"""Where the values of a span begin."""


def strip(spot: Spot, first: Amount, itemsize: int) -> Strip:
    """Values that follow each other from `spot`, which has element `first`."""
    return lambda span: spot.plus((span.start - first) * itemsize)


class Cut:
    """In each chunk, cell i lies between `edges[i]` and the next, and has more of `blocks[i]`."""

    def __init__(
        self, routes: Routes, lanes: int, chunks: Amount, edges: list[Amount], blocks: list[Stretch]
    ) -> None:
        self.chunks, self.lanes = chunks, lanes
        self._edges, self._blocks = edges, blocks
        self.all = self._cells(0, len(blocks))
        placement = routes.placement
        # Spread over a host's ranks, lanes are spread over its sockets and network cards.
        own = [placement.mates[lane * len(placement.mates) // lanes] for lane in range(lanes)]
        self._lane = own.index(placement.rank) if placement.rank in own else None
        self.peers = [ranks[(self._lane or 0) * len(ranks) // lanes] for ranks in placement.hosts]
        """For each host, its rank in this lane."""
        self._positions = routes.core

    @property
    def lane(self) -> Span:
        return self.part(range(self._positions))

    def part(self, positions: range) -> Span:
        """Of this lane. A rank that has none goes through the same motions with empty spans."""
        return NO_SPAN if self._lane is None else self._part(self._lane, positions)

    def share(self, seat: int, seats: int, itemsize: int) -> Span:
        """One of `seats` nearly equal spans, which have no cache line in common."""
        line, width = LINE // itemsize, self.all.stop
        start, stop = (quotient(width * edge, seats * line) * line for edge in (seat, seat + 1))
        return Span(start, width if seat + 1 == seats else stop, self.all.cells)

    def runs(self, span: Span) -> Iterator[Span]:
        """`span` in pieces that are contiguous in the array."""
        if len(span.cells) == 1:
            yield span
        else:
            yield from (self._cells(cell, cell + 1) for cell in span.cells)

    def extent(self, span: Span) -> Extent:
        """In the last chunk, a span of several cells includes padding."""
        if len(span.cells) != 1 or not span.width:
            return Extent(span.width)
        cell = self._cells(span.cells.start, span.cells.stop)
        length = self._blocks[span.cells.start].length
        return Extent(span.width, length - (span.start - cell.start), cell.width)

    def in_array(self, base: int, itemsize: int, origin: Amount = 0, at: Amount = 0) -> Strip:
        """A caller's array, which begins with element `origin`, `at` bytes from `base`."""

        def spot(span: Span) -> Spot:
            cell = self._cells(span.cells.start, span.cells.start + 1)
            start = self._blocks[span.cells.start].start - origin + span.start - cell.start
            return Spot(Buffer(base, at + start * itemsize, cell.width * itemsize))

        return spot

    def _cells(self, start: int, stop: int) -> Span:
        return Span(self._edges[start], self._edges[stop], range(start, stop))

    def _part(self, lane: int, positions: range) -> Span:
        raise NotImplementedError


class WholeCut(Cut):
    """Each chunk is the array's next `widest` elements, or about as many."""

    def __init__(
        self, routes: Routes, length: Amount, itemsize: int, widest: int, lanes: int
    ) -> None:
        chunks, line = ceiling(length, widest), LINE // itemsize
        part = ceiling(ceiling(length, chunks, widest), lanes * routes.core)
        self._each = rounded_up(part, line) if most(part) >= 16 * line else part
        self._width = rounded_up(self._each * routes.core, line if lanes > 1 else 1)
        super().__init__(routes, lanes, chunks, [0, self._width * lanes], [Stretch(0, length)])

    def _part(self, lane: int, positions: range) -> Span:
        start, is_last = self._width * lane, positions.stop == self._positions
        stop = self._width if is_last else self._each * positions.stop
        return Span(start + self._each * positions.start, start + stop)


class RankCut(Cut):
    """Each chunk has some of every rank's block, at the position of that rank's host."""

    def __init__(self, routes: Routes, blocks: Sequence[Stretch], widest: int, lanes: int) -> None:
        placement = routes.placement
        order: list[int] = []
        self._firsts: list[int] = []
        self._by_host: dict[tuple[int, int], tuple[int, int]] = {}
        for lane in range(lanes):
            for owner in routes.owners:
                self._firsts.append(len(order))
                for host in range(owner, len(placement.hosts), routes.core):
                    ranks = placement.hosts[host][lane::lanes]
                    self._by_host[lane, host] = len(order), len(order) + len(ranks)
                    order += ranks
        self._firsts.append(len(order))
        chunks, size = ceiling(sum(blocks[-1]), widest), placement.size
        if blocks[0].length == blocks[-1].length:
            width = ceiling(blocks[0].length, chunks, -(-widest // size))
            edges = [width * cell for cell in range(size + 1)]
        else:
            edges = [0]
            for rank in order:
                width = ceiling(blocks[rank].length, chunks, widest)
                edges.append(quotient(edges[-1] + width, 1, widest + size))
        super().__init__(routes, lanes, chunks, edges, [blocks[rank] for rank in order])
        cell = order.index(placement.rank)
        self.own = self._cells(cell, cell + 1)

    def of_host(self, host: int) -> Span:
        """The cells that the ranks of `host` have in this lane."""
        return NO_SPAN if self._lane is None else self._cells(*self._by_host[self._lane, host])

    def _part(self, lane: int, positions: range) -> Span:
        first = lane * self._positions
        return self._cells(*(self._firsts[first + at] for at in (positions.start, positions.stop)))
