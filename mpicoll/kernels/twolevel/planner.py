"""Choosing a call's algorithm and chunk size. Every choice is the same on all ranks."""

from collections.abc import Callable
from functools import cache

from ...backend import Call
from ..channel import barrier_call
from ..native.records import LINE
from . import large, pairwise, small
from .chunks import Cut
from .folding import order_matters, partial_dtype
from .routes import Placement, Routes
from .writer import ENDLESS, Site, Writer, whole_lines

_SMALL_BYTES = 64 << 10
"""The longest payload of a message that rides on the agreement."""
_LEADER_BYTES = 256 << 10
"""The most that a leader reduces for its host, before sharing the work pays."""
_PART_BYTES = 128 << 10
"""What each host keeps of a lane's chunk, as far as `_CHUNK_BYTES` allows."""
_CHUNK_BYTES = 1 << 20
_LANE_BYTES = 128 << 10
"""The least of a chunk that is worth a lane of its own."""
_MOST_LANES = 8
_EAGER_BYTES = 63 << 10
"""Over TCP, MPI libraries send this much at once, without first asking the receiver for room."""
_PHASE_BYTES = 1 << 20
"""Shared memory for each rank and phase of the pipeline."""
_PAIR_BYTES = 256 << 10
_LEAST_PAIR_BYTES = 16 << 10
_ALL_PAIRS_BYTES = 8 << 20
_WIDEST_ITEM = 16


class Planner:
    def __init__(self, placement: Placement, bound: Callable[[int], int]) -> None:
        """`bound` turns a usual size into the one that the ring's settings allow."""
        self.placement = placement
        self.by_rank = Routes(placement, placement.by_rank())
        self.by_host = Routes(placement, placement.by_host())
        self.barrier = barrier_call(placement.size)
        # Between two hosts, a small call sends no more bytes than a large one would.
        self.capacity = bound(_SMALL_BYTES * (2 if len(placement.hosts) <= 2 else 1))
        self._most_nodes: dict[Routes, int] = {}
        self._bound = bound
        self._fewest, self._most = (pick(map(len, placement.hosts)) for pick in (min, max))
        self._staging = _PHASE_BYTES * large.lifetime(self.by_host)
        self._copies = cache(large.staged_copies)

    def own_nodes(self) -> list[int]:
        """For each order, the most subtrees that this rank sends at once in a small call."""
        return [
            max((len(round.nodes_sent) for round in routes.rounds), default=1)
            if self.placement.local_rank == 0
            else 1
            for routes in (self.by_rank, self.by_host)
        ]

    def hear(self, everyone: list[list[int]]) -> None:
        """Learn all ranks' `own_nodes`, which would take one rank quadratic time to work out."""
        most = map(max, zip(*everyone, strict=True))
        self._most_nodes = dict(zip((self.by_rank, self.by_host), most, strict=True))

    def staging_bytes(self) -> int:
        """The shared memory that large calls need for each rank of a host with several."""
        copies = max(map(self._copies, (self.by_rank, self.by_host)))
        # A chunk is rounded up by an element for each rank, or to whole lines of elements.
        rounding = (self.placement.size + 2 * LINE) * _WIDEST_ITEM
        return whole_lines(self._staging + int(copies * rounding))

    def is_small(self, call: Call) -> bool:
        if call.reduction is None:
            return small.Parcels.board_bytes(call) <= self.capacity
        length = call.block * (self.placement.size if call.collective.splits else 1)
        nodes = self._most_nodes[self._routes(call)]
        itemsize = (partial_dtype(call) if self.placement.size > 2 else call.dtype).itemsize
        fits = nodes * length * itemsize <= self.capacity
        return fits and self._most * length * call.dtype.itemsize <= _LEADER_BYTES

    def write(self, site: Site, call: Call) -> Writer:
        """The steps of `call`. Unless it is small, the ranks must have agreed on it."""
        routes, collective = self._routes(call), call.collective
        if self.is_small(call):
            writer = Writer(site)
            cargo = (small.Partials if collective.reduces else small.Parcels)(writer, routes, call)
            small.write(writer, routes, cargo, self.capacity)
            return writer
        is_pairwise = not collective.reduces and (collective.splits or collective.to_root)
        method = self._reduction if collective.reduces else self._move
        writer = self._pairwise(site, call) if is_pairwise else method(site, routes, call)
        if is_pairwise or large.sends_from_arrays(routes):
            # MPI goes on reading the array of a send that was abandoned, which its owner may then
            # change. So no rank trusts what it got until all have said that their sends are over.
            writer.drain()
            small.write(writer, self.by_host, small.Parcels(writer, self.by_host, self.barrier), 0)
        return writer

    def _routes(self, call: Call) -> Routes:
        return self.by_rank if order_matters(call) else self.by_host

    def _pairwise(self, site: Site, call: Call) -> Writer:
        width = min(_PAIR_BYTES, max(_ALL_PAIRS_BYTES // self.placement.size, _LEAST_PAIR_BYTES))
        width = self._bound(min(width, self._staging // (pairwise.PHASES * self._most)))
        writer = Writer(site, -(-call.block * call.dtype.itemsize // width))
        pairwise.write(writer, self.placement, call, width)
        return writer

    def _reduction(self, site: Site, routes: Routes, call: Call) -> Writer:
        itemsize, splits = call.dtype.itemsize, call.collective.splits
        length = call.block * (self.placement.size if splits else 1)
        most, lanes = self._measure(routes, length, partial_dtype(call).itemsize)
        if splits:
            cut, own = Cut.by_rank(routes, call.sends, most, lanes)
        else:
            cut = Cut.whole(routes, length, most, lanes)
        writer = Writer(site, cut.chunks)
        pipeline = large.Pipeline(writer, routes, cut, call, itemsize, self._longest(call))
        if splits:
            pipeline.reduce_scatter(own)
        else:
            pipeline.allreduce()
        return writer

    def _move(self, site: Site, routes: Routes, call: Call) -> Writer:
        itemsize, joins = call.dtype.itemsize, call.collective.joins
        blocks = [slice(part.start * itemsize, part.stop * itemsize) for part in call.receives]
        length = max(block.stop for block in blocks)
        most, lanes = self._measure(routes, length, 1)
        if joins:
            cut, own = Cut.by_rank(routes, blocks, most, lanes)
        else:
            cut = Cut.whole(routes, length, most, lanes)
        writer = Writer(site, cut.chunks)
        pipeline = large.Pipeline(writer, routes, cut, call, 1, self._longest(call))
        if joins:
            pipeline.allgather(own)
        else:
            pipeline.broadcast()
        return writer

    def _longest(self, call: Call) -> int:
        """The most bytes in one message of the pipeline."""
        if call.collective.rooted:
            # Here data flows one way, and a sender that never waits could swamp its receiver.
            return ENDLESS
        # Where tests shrink the chunks, those still take several messages.
        return self._bound(4 * _EAGER_BYTES) // 4

    def _measure(self, routes: Routes, length: int, itemsize: int) -> tuple[int, int]:
        """The most elements in a chunk, and the number of lanes."""
        lanes = min(self._fewest, _MOST_LANES)
        nbytes = min(_PART_BYTES * len(self.placement.hosts), _CHUNK_BYTES) * lanes
        if copies := self._copies(routes):
            nbytes = min(nbytes, int(self._staging / copies))
        most = max(1, self._bound(nbytes) // itemsize)
        least = self._bound(_LANE_BYTES * _MOST_LANES) // _MOST_LANES
        return most, max(1, min(lanes, min(length, most) * itemsize // least))
