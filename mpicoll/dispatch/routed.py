"""A prepared call at one set of lengths: the parts that each rank sends and receives."""

from collections.abc import Sequence
from typing import Any

from ..backend import Call
from ..collectives import Collective, Shape
from ..dtypes import DType
from ..kernels import routing as rules
from ..kernels.channel import call_from
from ..kernels.routing import ABSENT, NO_AXIS, NOTE_WORDS, PART_WORDS, Routing
from .requests import Request


def routing_for(
    collective: Collective,
    rank: int,
    size: int,
    root: int = 0,
    ndim: int = 1,
    axis: int = 0,
    concat_axis: int = 0,
) -> Routing:
    """All of a `Routing` that follows from the collective's record and its axes."""
    split = axis if collective.splits else NO_AXIS
    join = (concat_axis if collective.splits else axis) if collective.joins else NO_AXIS
    routing = Routing(0, rank, size, root, max(ndim, collective.joins), 0, split, join, NO_AXIS)
    sources = collective.sources(rank, size, root)
    destinations = collective.destinations(rank, size, root)
    routing.first_source, routing.sources_end = sources.start, sources.stop
    routing.first_destination, routing.destinations_end = destinations.start, destinations.stop
    routing.from_root, routing.uneven = collective.from_root, collective.uneven
    routing.has_input = rank == root or not collective.from_root
    routing.has_result = rank == root or not collective.to_root
    if collective.uneven:
        routing.exchanges = not collective.reduces
        routing.shares_counts = collective.splits and not collective.from_root and split != join
        if routing.exchanges:
            routing.varying = join if collective.joins else split
    return routing


class RoutedCall:
    """Making it works out the signature. Once `heard` has the others' notes, `settle` the rest."""

    call: Call
    shape: Shape | None
    """Of this rank's result, if it gets one."""
    request = Request("")
    identity: Any = None
    """The result, where no rank has any data for it."""

    def __init__(self, routing: Routing, shape: Shape, counts: Sequence[int] | None) -> None:
        size = routing.size
        self.routing, self.sends = routing, bool(routing.has_input)
        self.counts = [0] * size if counts is None else list(counts)
        self.lengths = list(shape or (1,))
        self.told, self.heard = [0] * (NOTE_WORDS * size), [0] * (NOTE_WORDS * size)
        self.parts, self.rows = [0] * (PART_WORDS * size), [0] * size
        self.tiles: dict[int, Call] = {}
        """Where it goes in tiles, the call for one of each length."""
        self.signature = rules.sign(routing, self.lengths, self.counts, counts is not None)
        rules.tell(routing, self.lengths, self.counts, self.told, self.heard)

    def settle(self, collective: Collective, dtype: DType, reduction: str | None) -> bool:
        """False if this rank's counts are not the root's."""
        routing, result = self.routing, [0] * self.routing.ndim
        rules.measure(routing, self.lengths, self.heard, self.rows, result)
        block = rules.route(routing, self.lengths, self.told, self.heard, 1, self.parts)
        self.shape = tuple(result) if routing.has_result else None
        self.call = call_from(
            *(collective.runs_as or collective, dtype, reduction, routing.root),
            *(self.parts, block, self.signature),
        )
        return block != ABSENT


def flat_call(
    collective: Collective,
    dtype: DType,
    reduction: str | None,
    root: int,
    rank: int,
    size: int,
    block: int,
    signature: int,
) -> Call:
    """The call in which each part has `block` elements."""
    shape = (block * (size if collective.splits else 1),)
    plan = RoutedCall(routing_for(collective, rank, size, root), shape, None)
    plan.signature = signature
    plan.settle(collective, dtype, reduction)
    return plan.call
