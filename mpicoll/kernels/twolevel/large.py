"""Large reductions, allgather and broadcast, once the ranks have agreed.

A chunk passes through phases: into shared memory, reduced on the host, scattered between hosts,
gathered between hosts, and out of shared memory. Each phase works on another chunk at a time.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from ...backend import Call
from ..native.programs import IN_OUT, IN_X
from .chunks import NO_SPAN, Cut, Span, Strip, divide, strip
from .folding import Folder
from .routes import Routes, Stage
from .tree import Node
from .writer import Extent, Spot, Writer

_INPUT_PHASES = 2


def lifetime(routes: Routes) -> int:
    """The most phases for which a subtree's value or the result stays in shared memory."""
    return len(routes.stages) + 3


def staged_copies(routes: Routes) -> float:
    """The most chunks that any host keeps in shared memory, for each of its ranks."""

    def on_host(ranks: list[int], nodes: list[Node]) -> float:
        folded = len(ranks) - sum(node.is_leaf for node in nodes)
        return (_INPUT_PHASES * folded + lifetime(routes) * (len(nodes) + 1)) / len(ranks)

    hosts = zip(routes.placement.hosts, routes.host_nodes, strict=True)
    return max((on_host(*host) for host in hosts if len(host[0]) > 1), default=0)


def sends_from_arrays(routes: Routes) -> bool:
    """Whether some rank has nothing to combine on its host, and so sends from `x` or `out`."""
    return any(node.is_leaf for nodes in routes.host_nodes for node in nodes)


class Pipeline:
    def __init__(
        self, writer: Writer, routes: Routes, cut: Cut, call: Call, itemsize: int, longest: int
    ) -> None:
        """`itemsize` is that of the elements that `cut` counts, and `longest` bounds a message."""
        self._writer, self._routes, self._cut, self._call = writer, routes, cut, call
        self._placement = routes.placement
        self._itemsize, self._longest = itemsize, longest
        self._alone = len(routes.placement.mates) == 1
        self._x, self._out = cut.in_array(IN_X, itemsize), cut.in_array(IN_OUT, itemsize)

    def allreduce(self) -> None:
        """And reduce, which gathers only towards the root."""
        placement, stages = self._placement, self._routes.stages
        root = self._call.root if self._call.collective.to_root else None
        root_host = None if root is None else placement.host_of[root]
        wanted = root in (None, placement.rank)
        result = self._out if self._alone and wanted else self._room(self._cut.all, self._itemsize)
        values = self._reduce_on_host(result)
        swaps = bool(stages) and self._can_swap(stages[-1])
        halving = stages[:-1] if swaps else stages
        for stage in halving:
            values = self._scatter(stage, values, result)
        active = True
        if swaps:
            active = self._swap(stages[-1], values, result, self._seat(root_host, len(halving)))
        for index in reversed(range(len(halving))):
            active = self._gather(stages[index], result, self._seat(root_host, index), active)
        self._deliver(result, self._out, self._cut.all if wanted else NO_SPAN)

    def reduce_scatter(self, own: Span) -> None:
        origin = self._call.sends[self._placement.rank].start
        out = self._cut.in_array(IN_OUT, self._itemsize, origin)
        result = out if self._alone else self._room(self._cut.all, self._itemsize)
        values = self._reduce_on_host(result)
        for stage in self._routes.stages:
            values = self._scatter(stage, values, result)
        self._deliver(result, out, own)

    def allgather(self, own: Span) -> None:
        origin = self._call.receives[self._placement.rank].start * self._call.dtype.itemsize
        result = self._out if self._is_direct else self._room(self._cut.all, 1)
        self._copy(self._cut.in_array(IN_X, 1, origin), result, own)
        self._publish()
        for stage in reversed(self._routes.stages):
            self._gather(stage, result, None, True)
        self._deliver(result, self._out, self._cut.all)

    def broadcast(self) -> None:
        """Down a binary tree of hosts, so that each receives once and sends at most twice."""
        placement, cut, writer = self._placement, self._cut, self._writer
        hosts, top = len(placement.hosts), placement.host_of[self._call.root]
        place, is_root = (placement.host - top) % hosts, placement.rank == self._call.root
        own = self._x if is_root else self._out
        data = own if self._alone else self._room(cut.all, 1)
        if place:
            self._receive((top + (place - 1) // 2) % hosts, data, cut.lane, 1)
        elif is_root:
            self._copy(own, data, cut.all)
        writer.next_phase(publish=not place)
        for child in range(2 * place + 1, min(2 * place + 3, hosts)):
            self._send((top + child) % hosts, data, cut.lane, 1)
        writer.next_phase(publish=bool(place))
        self._copy(data, self._out, cut.all)

    @cached_property
    def _folder(self) -> Folder:
        return Folder(self._writer, self._routes.tree, self._call)

    @cached_property
    def _is_direct(self) -> bool:
        """Whether this rank's messages can all go from or to the caller's own array."""
        parts = [part for stage in self._routes.stages[:1] for part in self._cut.parts(stage)]
        return self._alone and all(map(self._cut.is_unbroken, parts))

    def _reduce_on_host(self, result: Strip) -> dict[Node, Strip]:
        """The values of this host's subtrees, at least for this rank's lane."""
        placement, tree, cut = self._placement, self._routes.tree, self._cut
        nodes, leaf = self._routes.host_nodes[placement.host], tree.leaf(placement.rank)
        if self._is_direct:
            inputs = {leaf: self._x}
            share = cut.all
        else:
            inputs = {
                each: self._room(cut.all, self._itemsize, None if each in nodes else _INPUT_PHASES)
                for each in map(tree.leaf, placement.mates)
            }
            share = self._share_of_host()
            # What only this rank reads need not be copied.
            kept = cut.lane if leaf in nodes else share
            kept = kept if cut.is_unbroken(kept) else NO_SPAN
            for span in (Span(0, kept.start), Span(kept.stop, cut.all.stop)):
                self._copy(self._x, inputs[leaf], span)
            inputs[leaf] = self._x if kept.width else inputs[leaf]
            self._publish()
        values = self._fold(nodes, inputs, share, result, cut.all)
        if cut.lanes < len(placement.mates) and self._routes.stages:
            self._publish()
        return values

    def _share_of_host(self) -> Span:
        """The span that this rank reduces for its host."""
        cut, placement = self._cut, self._placement
        if cut.lanes == len(placement.mates):
            return cut.lane
        return Span(*divide(cut.all.stop, len(placement.mates))[placement.local_rank :][:2])

    def _fold(
        self,
        nodes: Iterable[Node],
        known: dict[Node, Strip],
        span: Span,
        result: Strip,
        shared: Span | None = None,
    ) -> dict[Node, Strip]:
        """Work out `span` of `nodes`. With `shared`, into shared room for that span."""
        values, spots = {}, {node: value(span.start) for node, value in known.items()}
        for node in nodes:
            if node == self._routes.tree.root:
                values[node] = result
            elif node in known:
                values[node] = known[node]
                continue
            elif shared:
                values[node] = self._room(shared, self._folder.itemsize(node))
            else:
                values[node] = self._private(span, self._folder.itemsize(node))
            self._folder.fold(node, spots, self._cut.extent(span), values[node](span.start))
        return values

    def _scatter(self, stage: Stage, values: dict[Node, Strip], result: Strip) -> dict[Node, Strip]:
        """Reduce the team's values, each host its own part."""
        parts = self._cut.parts(stage)
        own = parts[stage.seat]
        values = values | self._exchange(stage, values, own, parts)
        return self._fold(stage.merged, values, own, result)

    def _can_swap(self, stage: Stage) -> bool:
        """Whether sending whole values costs no more than a scatter and a gather."""
        sizes = [sum(map(self._folder.itemsize, nodes)) for nodes in stage.nodes]
        return sizes == [self._itemsize] * 2

    def _swap(
        self, stage: Stage, values: dict[Node, Strip], result: Strip, towards: int | None
    ) -> bool:
        """Reduce a pair's values on both hosts, or at seat `towards`. Returns whether here."""
        both = Span(self._cut.part(stage, 0).start, self._cut.part(stage, 1).stop)
        wanted = [both if towards in (None, seat) else NO_SPAN for seat in range(2)]
        values = values | self._exchange(stage, values, wanted[stage.seat], wanted)
        self._fold(stage.merged, values, wanted[stage.seat], result)
        return towards in (None, stage.seat)

    def _exchange(
        self, stage: Stage, values: dict[Node, Strip], own: Span, parts: list[Span]
    ) -> dict[Node, Strip]:
        """Send each seat its part of `values`, and return what they sent."""
        received = {}
        for seat in stage.others:
            for node in stage.nodes[seat]:
                itemsize = self._folder.itemsize(node)
                received[node] = self._private(own, itemsize)
                self._receive(stage.team[seat], received[node], own, itemsize)
        for seat in stage.others:
            for node in stage.nodes[stage.seat]:
                self._send(stage.team[seat], values[node], parts[seat], self._folder.itemsize(node))
        self._writer.next_phase()
        return received

    def _gather(self, stage: Stage, result: Strip, towards: int | None, active: bool) -> bool:
        """Join the team's parts on all its hosts, or at seat `towards`. Returns whether here."""
        parts, here = self._cut.parts(stage), active and towards in (None, stage.seat)
        for seat in stage.others if here else ():
            self._receive(stage.team[seat], result, parts[seat], self._itemsize)
        for seat in stage.others:
            if active and towards in (None, seat):
                self._send(stage.team[seat], result, parts[stage.seat], self._itemsize)
        self._writer.next_phase()
        return here

    def _deliver(self, result: Strip, out: Strip, span: Span) -> None:
        self._publish()
        self._copy(result, out, span)

    def _seat(self, host: int | None, stage: int) -> int | None:
        return None if host is None else self._routes.seat_of(host, stage)

    def _publish(self) -> None:
        if not self._alone:
            self._writer.next_phase(publish=True)

    def _room(self, span: Span, itemsize: int, phases: int | None = None) -> Strip:
        """Room that all ranks of the host can reach."""
        if self._alone:
            return self._private(span, itemsize)
        spot = self._writer.shared(span.width * itemsize, phases or lifetime(self._routes))
        return strip(spot, span.start, itemsize)

    def _private(self, span: Span, itemsize: int) -> Strip:
        return strip(self._writer.private(span.width * itemsize), span.start, itemsize)

    def _copy(self, source: Strip, target: Strip, span: Span) -> None:
        for run in self._cut.runs(span) if source is not target else ():
            extent = self._cut.extent(run)
            self._writer.copy(source(run.start), target(run.start), extent, self._itemsize)

    def _send(self, host: int, data: Strip, span: Span, itemsize: int) -> None:
        for spot, extent in self._messages(data, span, itemsize):
            self._writer.send(self._cut.peers[host], spot, extent, itemsize)

    def _receive(self, host: int, data: Strip, span: Span, itemsize: int) -> None:
        for spot, extent in self._messages(data, span, itemsize):
            self._writer.receive(self._cut.peers[host], spot, extent, itemsize)

    def _messages(self, data: Strip, span: Span, itemsize: int) -> Iterator[tuple[Spot, Extent]]:
        for first, extent in self._cut.extent(span).pieces(max(self._longest // itemsize, 1)):
            yield data(span.start).plus(first * itemsize), extent
