"""Large reductions, allgather and broadcast, once the ranks have agreed.

A chunk passes through phases: into shared memory, reduced on the host, scattered between hosts,
gathered between hosts, and out of shared memory. Each phase works on another chunk at a time.
"""

from collections.abc import Iterable
from functools import cached_property

from ..native.programs import ABSOLUTE, GUARD, IN_OUT, IN_X
from .chunks import NO_SPAN, Cut, RankCut, Span, Strip, WholeCut, strip
from .folding import Folder
from .lengths import Outline, input_of
from .routes import Routes, Stage
from .tree import Node
from .writer import Writer, fixed

_INPUT_PHASES = 2


def lifetime(routes: Routes) -> int:
    """The most phases for which a subtree's value or the result stays in shared memory."""
    return (len(routes.placement.hosts) - 1).bit_length() + 3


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
    def __init__(self, writer: Writer, routes: Routes, cut: Cut, call: Outline) -> None:
        self._writer, self._routes, self._cut, self._call = writer, routes, cut, call
        self._placement = placement = routes.placement
        self._itemsize = itemsize = call.dtype.itemsize
        self._alone = len(placement.mates) == 1
        self._is_direct = self._alone and (isinstance(cut, WholeCut) or placement.size <= 2)
        """Whether this rank's messages can all go from or to the caller's own array."""
        self._x, self._out = cut.in_array(IN_X, itemsize), cut.in_array(IN_OUT, itemsize)

    def allreduce(self) -> None:
        """And reduce, which gathers only towards the root."""
        placement, routes, cut = self._placement, self._routes, self._cut
        root = self._call.root if self._call.collective.to_root else None
        towards = None if root is None else placement.host_of[root] % routes.core
        wanted = root in (None, placement.rank)
        result = self._out if self._alone and wanted else self._room(cut.all, self._itemsize)
        values = self._reduce_on_host(result)
        swaps = self._can_swap()
        halving = routes.stages[:-1] if swaps else routes.stages
        for stage in halving:
            values = self._scatter(stage, values, result)
        if swaps:
            self._swap(routes.stages[-1], values, result, towards)
        for stage in reversed(halving):
            self._gather(stage, result, towards)
        if root is not None and towards not in (None, placement.host_of[root]):
            self._hand_over(towards or 0, placement.host_of[root], result, cut.lane)
        self._deliver(result, self._out, cut.all if wanted else NO_SPAN)

    def reduce_scatter(self, cut: RankCut) -> None:
        placement, (owner, guest) = self._placement, self._routes.pair
        out = cut.in_array(IN_OUT, self._itemsize, self._call.sends[placement.rank].start)
        is_direct = self._alone and guest in (None, placement.host)
        result = out if is_direct else self._room(cut.all, self._itemsize)
        values = self._reduce_on_host(result)
        for stage in self._routes.stages:
            values = self._scatter(stage, values, result)
        self._hand_over(owner, guest, result, NO_SPAN if guest is None else cut.of_host(guest))
        self._deliver(result, out, cut.own)

    def allgather(self, cut: RankCut) -> None:
        origin, (owner, guest) = self._call.receives[self._placement.rank].start, self._routes.pair
        result = self._out if self._is_direct else self._room(cut.all, 1)
        self._copy(cut.in_array(IN_X, 1, origin), result, cut.own)
        self._publish()
        self._hand_over(guest, owner, result, NO_SPAN if guest is None else cut.of_host(guest))
        for stage in reversed(self._routes.stages):
            self._gather(stage, result, None)
        self._deliver(result, self._out, cut.all)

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

    def _reduce_on_host(self, result: Strip) -> dict[Node, Strip]:
        """The values of this host's subtrees, at least for this rank's lane."""
        placement, tree, cut = self._placement, self._routes.tree, self._cut
        nodes, leaf = self._routes.host_nodes[placement.host], tree.leaf(placement.rank)
        seats = len(placement.mates)
        share = cut.lane
        if cut.lanes < seats:
            share = cut.share(placement.local_rank, seats, self._itemsize)
        if self._is_direct:
            inputs = {leaf: self._x}
        elif self._call.is_mapped:
            inputs = {
                tree.leaf(mate): cut.in_array(ABSOLUTE, self._itemsize, 0, input_of(seat))
                for seat, mate in enumerate(placement.mates)
            }
        else:
            inputs = {tree.leaf(mate): self._input_room(mate, nodes) for mate in placement.mates}
            if isinstance(cut, WholeCut):
                # What only this rank reads need not be copied.
                kept = cut.lane if leaf in nodes else share
                for span in (Span(0, kept.start), Span(kept.stop, cut.all.stop)):
                    self._copy(self._x, inputs[leaf], span)
                inputs[leaf] = self._x
            else:
                self._copy(self._x, inputs[leaf], cut.all)
            self._publish()
        values = self._fold(nodes, inputs, share, result, cut.all)
        if self._call.is_mapped:
            self._writer.mark(GUARD, fixed(0))
        if cut.lanes < seats and self._routes.stages:
            self._publish()
        return values

    def _input_room(self, mate: int, nodes: list[Node]) -> Strip:
        if self._routes.tree.leaf(mate) in nodes:
            return self._room(self._cut.all, self._itemsize)
        spot = self._writer.room_of(mate, self._cut.all.width * self._itemsize, _INPUT_PHASES)
        return strip(spot, 0, self._itemsize)

    def _fold(
        self,
        nodes: Iterable[Node],
        known: dict[Node, Strip],
        span: Span,
        result: Strip,
        shared: Span | None = None,
    ) -> dict[Node, Strip]:
        """Work out `span` of `nodes`. With `shared`, into shared room for that span."""
        values, spots = {}, {node: value(span) for node, value in known.items()}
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
            self._folder.fold(node, spots, self._cut.extent(span), values[node](span))
        return values

    def _scatter(self, stage: Stage, values: dict[Node, Strip], result: Strip) -> dict[Node, Strip]:
        """Send others their parts of `values`, and reduce this host's with what they send."""
        part, received = self._cut.part, {}
        for host, positions, nodes in stage.receives:
            for node in nodes:
                itemsize = self._folder.itemsize(node)
                received[node] = self._private(part(positions), itemsize)
                self._receive(host, received[node], part(positions), itemsize)
        for host, positions, nodes in stage.sends:
            for node in nodes:
                self._send(host, values[node], part(positions), self._folder.itemsize(node))
        self._writer.next_phase()
        if not stage.receives:
            return values
        return self._fold(stage.merged, values | received, part(stage.receives[0][1]), result)

    def _can_swap(self) -> bool:
        """Whether, in the last stage, whole values cost no more than a scatter and a gather."""
        routes = self._routes
        if not routes.stages or routes.core < len(self._placement.hosts):
            return False
        legs = routes.stages[-1].sends + routes.stages[-1].receives
        return all(sum(map(self._folder.itemsize, leg.nodes)) == self._itemsize for leg in legs)

    def _swap(
        self, stage: Stage, values: dict[Node, Strip], result: Strip, towards: int | None
    ) -> None:
        """Reduce a pair's values on both hosts, or on the one that is nearer to `towards`."""
        (sent,), (received,) = stage.sends, stage.receives
        first = min(sent.positions.start, received.positions.start)
        both = range(first, first + 2)
        sends = [sent._replace(positions=both)] * stage.leads(sent.host, towards)
        receives = [received._replace(positions=both)] * stage.leads(self._placement.host, towards)
        self._scatter(stage._replace(sends=sends, receives=receives), values, result)

    def _gather(self, stage: Stage, result: Strip, towards: int | None) -> None:
        """A stage backwards: for all hosts, or those on the way to `towards`."""
        for host, positions, _ in stage.sends if stage.leads(self._placement.host, towards) else ():
            self._receive(host, result, self._cut.part(positions), self._itemsize)
        for host, positions, _ in stage.receives:
            if stage.leads(host, towards):
                self._send(host, result, self._cut.part(positions), self._itemsize)
        self._writer.next_phase()

    def _hand_over(self, sender: int | None, receiver: int | None, data: Strip, span: Span) -> None:
        """Between a host of the core and its guest, in a phase that all hosts have."""
        if sender is not None and receiver is not None:
            if self._placement.host == sender:
                self._send(receiver, data, span, self._itemsize)
            elif self._placement.host == receiver:
                self._receive(sender, data, span, self._itemsize)
        if self._routes.core < len(self._placement.hosts):
            self._writer.next_phase()

    def _deliver(self, result: Strip, out: Strip, span: Span) -> None:
        self._publish()
        self._copy(result, out, span)

    def _publish(self) -> None:
        if not self._alone:
            self._writer.next_phase(publish=True)

    def _room(self, span: Span, itemsize: int) -> Strip:
        """Room that all ranks of the host can reach."""
        spot = self._writer.shared(span.width * itemsize, lifetime(self._routes))
        return strip(spot, span.start, itemsize)

    def _private(self, span: Span, itemsize: int) -> Strip:
        return strip(self._writer.private(span.width * itemsize), span.start, itemsize)

    def _copy(self, source: Strip, target: Strip, span: Span) -> None:
        for run in self._cut.runs(span) if source is not target else ():
            self._writer.copy(source(run), target(run), self._cut.extent(run), self._itemsize)

    def _send(self, host: int, data: Strip, span: Span, itemsize: int) -> None:
        self._writer.send(self._cut.peers[host], data(span), self._cut.extent(span), itemsize)

    def _receive(self, host: int, data: Strip, span: Span, itemsize: int) -> None:
        self._writer.receive(self._cut.peers[host], data(span), self._cut.extent(span), itemsize)
