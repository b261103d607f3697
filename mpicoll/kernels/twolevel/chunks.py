"""How a large call's array is cut into chunks, and a chunk into parts for lanes and hosts.

A lane is one rank on each host. It carries its own range of every chunk across the network.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..native.records import LINE
from .routes import Routes, Stage
from .writer import Buffer, Extent, Spot

Strip = Callable[[int], Spot]
"""Where some values lie, by their element's index in the chunk."""


class Span(NamedTuple):
    """A range of a chunk's elements."""

    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start


NO_SPAN = Span(0, 0)


class Cell(NamedTuple):
    """In each chunk, `span` has the next elements of the array's `part`."""

    span: Span
    part: slice


def strip(spot: Spot, first: int, itemsize: int) -> Strip:
    """Values that follow each other from `spot`, which has element `first`."""
    return lambda index: spot.plus((index - first) * itemsize)


def divide(width: int, count: int) -> list[int]:
    """The edges of `count` nearly equal parts, on cache lines where the parts are long enough."""
    grain = LINE if width >= 16 * LINE * count else 1
    return [width * part // count // grain * grain for part in range(count)] + [width]


class Cut:
    def __init__(self, routes: Routes, chunks: int, cells: list[Cell], edges: list[int]) -> None:
        """`edges` bound each lane's part for each position, lane by lane."""
        placement, hosts = routes.placement, len(routes.placement.hosts)
        self.chunks = chunks
        self.all = Span(0, edges[-1])
        self.lanes = (len(edges) - 1) // hosts
        self._cells = [cell for cell in cells if cell.span.width]
        self._starts = [cell.span.start for cell in self._cells]
        # A rank that has no lane goes through the same motions with empty spans.
        lane = placement.local_rank if placement.local_rank < self.lanes else None
        self._edges = [0] * (hosts + 1) if lane is None else edges[lane * hosts :][: hosts + 1]
        self.lane = Span(self._edges[0], self._edges[-1])
        self.peers = [ranks[lane or 0] for ranks in placement.hosts]
        """For each host, its rank in this lane."""

    @classmethod
    def whole(cls, routes: Routes, length: int, most: int, lanes: int) -> "Cut":
        """Each chunk is the array's next `most` elements, or fewer."""
        width = -(-length // -(-length // most))
        width += -width % LINE if width > 16 * LINE else 0
        edges = divide(width, lanes * len(routes.placement.hosts))
        return cls(routes, -(-length // width), [Cell(Span(0, width), slice(0, length))], edges)

    @classmethod
    def by_rank(
        cls, routes: Routes, blocks: Sequence[slice], most: int, lanes: int
    ) -> tuple["Cut", Span]:
        """Each chunk has some of every rank's block, at its host's position. Also this rank's."""
        placement = routes.placement
        chunks = -(-sum(block.stop - block.start for block in blocks) // most)
        cells, edges, at = {}, [0], 0
        for lane in range(lanes):
            for host in routes.owners:
                for rank in placement.hosts[host][lane::lanes]:
                    width = -(-(blocks[rank].stop - blocks[rank].start) // chunks)
                    cells[rank] = Cell(Span(at, at + width), blocks[rank])
                    at += width
                edges.append(at)
        return cls(routes, chunks, list(cells.values()), edges), cells[placement.rank].span

    def part(self, stage: Stage, seat: int) -> Span:
        """What `seat` keeps of this lane."""
        first = stage.first + seat * stage.share
        return Span(self._edges[first], self._edges[first + stage.share])

    def parts(self, stage: Stage) -> list[Span]:
        return [self.part(stage, seat) for seat in range(len(stage.team))]

    def is_unbroken(self, span: Span) -> bool:
        """Whether `span` is contiguous in the array."""
        return not span.width or span.stop <= self._cell(span.start).span.stop

    def runs(self, span: Span) -> Iterator[Span]:
        """`span` in unbroken pieces."""
        start = span.start
        while start < span.stop:
            stop = min(self._cell(start).span.stop, span.stop)
            yield Span(start, stop)
            start = stop

    def extent(self, span: Span) -> Extent:
        """In the last chunk, a span that is broken includes padding."""
        if not self.is_unbroken(span):
            return Extent(span.width)
        (first, stop), part = self._cell(span.start)
        return Extent(span.width, part.stop - part.start - (span.start - first), stop - first)

    def in_array(self, base: int, itemsize: int, origin: int = 0) -> Strip:
        """The caller's array, which begins at element `origin`."""

        def spot(index: int) -> Spot:
            span, part = self._cell(index)
            start = part.start - origin + index - span.start
            return Spot(Buffer(base, start * itemsize, span.width * itemsize))

        return spot

    def _cell(self, index: int) -> Cell:
        return self._cells[bisect_right(self._starts, index) - 1]
