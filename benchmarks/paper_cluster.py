"""The messages of the programs that `twolevel` writes, for a cluster that need not exist."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mpicoll.collectives import COLLECTIVES
from mpicoll.dispatch.routed import flat_call
from mpicoll.kernels.native.backend import parts_of
from mpicoll.kernels.native.programs import BLOCK, FINISH, IN_PLACE, RECEIVE, SEND
from mpicoll.kernels.twolevel.lengths import Amount, Unknown, outline
from mpicoll.kernels.twolevel.planner import Planner
from mpicoll.kernels.twolevel.routes import Placement
from mpicoll.kernels.twolevel.writer import Site, Writer


class Event(NamedTuple):
    action: int
    """SEND, RECEIVE or FINISH."""
    peer: int
    nbytes: int
    request: Any
    """The same in a FINISH and in what it finishes."""


def in_blocks(hosts: int, per_host: int) -> list[int]:
    return [rank // per_host for rank in range(hosts * per_host)]


class PaperCluster:
    def __init__(
        self, hosts: Sequence[int], ranks: Iterable[int] | None = None, has_rdma: bool = False
    ) -> None:
        """Planners for `ranks`, or all, of a ring whose ranks are on `hosts`."""
        self.size = len(hosts)
        self.planners = {r: Planner(Placement(hosts, r), int) for r in ranks or range(self.size)}
        first, *others = self.planners.values()
        # What is the same on all ranks is worked out once.
        for order in ("by_rank", "by_host"):
            shared = getattr(first, order)
            held_by = cache(shared.held_by)
            for routes in (getattr(planner, order) for planner in others):
                routes.host_nodes = shared.host_nodes
                routes.held_by = lambda hosts, held_by=held_by: held_by(tuple(hosts))
        everyone = [planner.survey(has_rdma) for planner in self.planners.values()]
        for planner in self.planners.values():
            planner.hear(set(everyone))
        self._addresses = [(rank, 0) for rank in range(self.size)]

    def programs(
        self, rank: int, name: str, block: int, dtype: Any = "f4", op: str = "sum", root: int = 0
    ) -> tuple[list[Writer], dict[int, int]]:
        """What `rank` runs for a call, its agreement included, and the call's own words."""
        planner, collective = self.planners[rank], COLLECTIVES[name]
        mates, room = dict.fromkeys(planner.placement.mates, 0), planner.staging_bytes()
        rooms = dict.fromkeys(mates, range(room))
        site = Site(self._addresses, mates, mates, rooms, range(room * len(mates)))
        reduction = op if collective.reduces else None
        call = flat_call(collective, np.dtype(dtype), reduction, root, rank, self.size, block, 0)
        given = {~index: word for index, word in enumerate(parts_of(call))}
        given |= {BLOCK: block * call.dtype.itemsize, IN_PLACE: 0}
        whole_class = outline(call, rank)
        calls = [planner.barrier] * (not planner.is_small(whole_class)) + [whole_class]
        return [planner.write(site, each) for each in calls], given

    def events(self, rank: int, *call: Any, **options: Any) -> Iterator[Event]:
        """In the order in which `rank` makes them."""
        writers, given = self.programs(rank, *call, **options)
        for writer in writers:
            yield from _play(writer, given)

    def sent(self, ranks: Iterable[int], *call: Any, **options: Any) -> list[int]:
        """The bytes of each message."""
        events = (each for rank in ranks for each in self.events(rank, *call, **options))
        return [each.nbytes for each in events if each.action == SEND]


def _play(writer: Writer, given: dict[int, int]) -> Iterator[Event]:
    @cache
    def solve(unknown: Unknown) -> int:
        if unknown.source is not None:
            return given[unknown.source]
        found = value(unknown.dividend) // value(unknown.divisor)
        assert found <= unknown.most
        return found

    def value(amount: Amount) -> int:
        if isinstance(amount, int):
            return amount
        return amount.constant + sum(solve(each) * n for each, n in amount.factors.items())

    steps = [
        (step, *map(value, (step.phase, *step.extent)))
        for step in writer.steps
        if step.action in (SEND, RECEIVE, FINISH)
    ]
    chunks = value(writer.chunks)
    for beat in range(value(writer.beats)):
        for step, phase, width, limit, stride in steps:
            chunk = beat - phase
            nbytes = step.scale * min(width, limit - chunk * stride)
            if 0 <= chunk < chunks and nbytes > 0:
                requests = step.spots[step.action != FINISH].buffer
                each = -(-nbytes // -(-nbytes // step.longest))
                for start in range(0, nbytes, each):
                    length = min(each, nbytes - start)
                    yield Event(step.action, step.subject, length, (requests, chunk, start))
