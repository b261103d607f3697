"""Choosing a size class's algorithm and chunk size. Every choice is the same on all ranks."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from ..channel import barrier_call
from ..native.records import LINE
from . import large, pairwise, prefixes, small
from .chunks import RankCut, WholeCut
from .folding import order_matters, partial_dtype
from .lengths import Amount, Outline, ceiling, most, outline
from .routes import Placement, Routes
from .writer import ENDLESS, Site, Writer, whole_lines

_SMALL_BYTES = 64 << 10
"""The longest array that rides on the agreement."""
_FEW_HOSTS = 16
"""Among more, the rounds of a large call cost more than what it saves on these arrays."""
_LEADER_BYTES = 256 << 10
"""Among few hosts, the most that a host reduces in a small call, before sharing the work pays."""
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
_COMBINED_BYTES = 4 << 10
"""The longest block for which an alltoall's extra copies cost less than a message."""
_PAIR_BYTES = 256 << 10
_LEAST_PAIR_BYTES = 16 << 10
_ALL_PAIRS_BYTES = 8 << 20
_WIDEST_ITEM = 16


class Survey(NamedTuple):
    """What a rank knows and the others need. The greatest of each counts."""

    nodes_by_rank: int
    """The most subtrees that it passes on at once in a small call."""
    nodes_by_host: int
    lacks_rdma: bool


class Planner:
    def __init__(self, placement: Placement, bound: Callable[[int], int]) -> None:
        """`bound` turns a usual size into the one that the ring's settings allow."""
        self.placement, hosts = placement, len(placement.hosts)
        self.by_rank = Routes(placement, placement.by_rank())
        self.by_host = Routes(placement, placement.by_host())
        self.barrier = outline(barrier_call(placement.size), placement.rank)
        # Between two hosts, a small call sends no more bytes than a large one would.
        self._small = bound(_SMALL_BYTES * (2 if hosts <= 2 else 1))
        self.capacity = self._small * (4 if hosts > _FEW_HOSTS and hosts.bit_count() == 1 else 1)
        """The longest payload of a small call, which may hold several subtrees."""
        self._everyone = Survey(1, 1, True)
        self._bound = bound
        self._fewest, self._most = (pick(map(len, placement.hosts)) for pick in (min, max))
        self._staging = _PHASE_BYTES * large.lifetime(self.by_host)
        self._copies = cache(large.staged_copies)

    def survey(self, has_rdma: bool) -> Survey:
        by_rank, by_host = map(small.most_nodes, (self.by_rank, self.by_host))
        return Survey(by_rank, by_host, not has_rdma)

    def hear(self, everyone: Iterable[Survey]) -> None:
        """Learn all ranks' `survey`, which would take one rank quadratic time to work out."""
        self._everyone = Survey(*map(max, zip(*everyone, strict=True)))

    def staging_bytes(self) -> int:
        """The shared memory that large calls need for each rank of a host with several."""
        copies = max(map(self._copies, (self.by_rank, self.by_host)))
        # A chunk is rounded up by an element for each rank, or to whole lines for each part.
        rounding = (self.placement.size + _MOST_LANES * LINE) * _WIDEST_ITEM
        return whole_lines(self._staging + self._staging // 8 + int(copies * rounding))

    def is_small(self, call: Outline) -> bool:
        if call.collective.prefix is not None:
            return False
        if call.reduction is None:
            return most(small.Parcels.board_bytes(call)) <= self._small
        length, everyone = most(call.input_length), self._everyone
        nodes = everyone.nodes_by_rank if order_matters(call) else everyone.nodes_by_host
        itemsize = (partial_dtype(call) if self.placement.size > 2 else call.dtype).itemsize
        nbytes = length * call.dtype.itemsize
        if len(self.placement.hosts) <= _FEW_HOSTS and self._most * nbytes > _LEADER_BYTES:
            return False
        return nbytes <= self._small and nodes * length * itemsize <= self.capacity

    def can_use_mapped(self, call: Outline) -> bool:
        """Whether `call` gains if this host's inputs are `comm.empty` arrays. Hosts may differ."""
        collective = call.collective
        is_whole = collective.reduces and not collective.splits and collective.prefix is None
        return is_whole and len(self.placement.mates) > 1 and not self.is_small(call)

    def write(self, site: Site, call: Outline) -> Writer:
        """The steps of `call`. Unless it is small, the ranks must have agreed on it."""
        routes, collective = self.by_rank if order_matters(call) else self.by_host, call.collective
        if self.is_small(call):
            writer = Writer(site, self.placement)
            cargo = (small.Partials if collective.reduces else small.Parcels)(writer, routes, call)
            small.write(writer, routes, cargo, self.capacity)
            return writer
        if collective.prefix is not None:
            width = max(1, min(most(call.block), self._bound(_PAIR_BYTES) // call.dtype.itemsize))
            chunks = ceiling(call.block, width)
            writer = Writer(site, self.placement, chunks, self._longest_message(call))
            prefixes.write(writer, self.placement, call, width)
            return writer
        if self._combines(call):
            pairwise.write_combined(writer := Writer(site, self.placement), self.placement, call)
            return writer
        is_pairwise = not collective.reduces and (collective.splits or collective.to_root)
        writer = self._pairwise(site, call) if is_pairwise else self._pipeline(site, routes, call)
        if is_pairwise or large.sends_from_arrays(routes):
            # MPI goes on reading the array of a send that was abandoned, which its owner may then
            # change. So no rank trusts what it got until all have said that their sends are over.
            writer.drain()
            small.write(writer, self.by_host, small.Parcels(writer, self.by_host, self.barrier), 0)
        return writer

    def _combines(self, call: Outline) -> bool:
        """Whether it is an alltoall that goes as one message for each pair of hosts."""
        longest = most(call.block)
        is_short = longest <= self._bound(16 * _COMBINED_BYTES) // 16
        fits = (
            2 * (self.placement.size * longest + len(self.placement.hosts) * LINE) <= self._staging
        )
        is_alltoall = call.collective.splits and call.collective.joins
        return is_alltoall and self._most > 1 and is_short and fits

    def _pairwise(self, site: Site, call: Outline) -> Writer:
        width = min(_PAIR_BYTES, max(_ALL_PAIRS_BYTES // self.placement.size, _LEAST_PAIR_BYTES))
        width = self._bound(min(width, self._staging // (pairwise.PHASES * self._most)))
        width = min(width, whole_lines(most(call.block)))
        writer = Writer(site, self.placement, ceiling(call.block, width))
        pairwise.write(writer, self.placement, call, width)
        return writer

    def _pipeline(self, site: Site, routes: Routes, call: Outline) -> Writer:
        collective, longest = call.collective, self._longest_message(call)
        if collective.splits or collective.joins:
            blocks = call.sends if collective.splits else call.receives
            cut = RankCut(routes, blocks, *self._measure(routes, sum(blocks[-1]), call))
            writer = Writer(site, self.placement, cut.chunks, longest)
            pipeline = large.Pipeline(writer, routes, cut, call)
            (pipeline.reduce_scatter if collective.splits else pipeline.allgather)(cut)
            return writer
        measures = self._measure(routes, call.block, call)
        whole = WholeCut(routes, call.block, call.dtype.itemsize, *measures)
        writer = Writer(site, self.placement, whole.chunks, longest)
        pipeline = large.Pipeline(writer, routes, whole, call)
        (pipeline.allreduce if collective.reduces else pipeline.broadcast)()
        return writer

    def _longest_message(self, call: Outline) -> int:
        # Where data flows one way, a sender that never waits could swamp its receiver. And RDMA
        # libraries ask first for all but tiny messages, so there each piece would only add a wait.
        if call.collective.rooted or not self._everyone.lacks_rdma:
            return ENDLESS
        # Where tests shrink the chunks, those still take several messages.
        return self._bound(4 * _EAGER_BYTES) // 4

    def _measure(self, routes: Routes, length: Amount, call: Outline) -> tuple[int, int]:
        """The most elements in a chunk, and the number of lanes."""
        lanes, itemsize = min(self._fewest, _MOST_LANES), partial_dtype(call).itemsize
        nbytes = min(_PART_BYTES * len(self.placement.hosts), _CHUNK_BYTES) * lanes
        if copies := self._copies(routes):
            nbytes = min(nbytes, int(self._staging / copies))
        widest = max(1, self._bound(nbytes) // itemsize)
        least = self._bound(_LANE_BYTES * _MOST_LANES) // _MOST_LANES
        return widest, max(1, min(lanes, min(most(length), widest) * itemsize // least))
