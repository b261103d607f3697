"""Which hosts talk to which, and which partial results they hold when they do."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from .tree import Node, Tree

_MOST_GROWTH = 1.5
"""Halving pays only while pairs of hosts hold hardly more subtrees than single ones."""


class Placement:
    """The ranks of each host, as one of them sees it. Hosts are numbered as they first appear."""

    def __init__(self, names: Sequence[Hashable], rank: int) -> None:
        by_name: dict[Hashable, list[int]] = {}
        for each, name in enumerate(names):
            by_name.setdefault(name, []).append(each)
        numbers = {name: number for number, name in enumerate(by_name)}
        self.rank, self.size = rank, len(names)
        self.hosts = list(by_name.values())
        self.host_of = [numbers[name] for name in names]
        self.host = self.host_of[rank]
        self.mates = self.hosts[self.host]
        """The ranks of this host, this one among them."""
        self.local_rank = self.mates.index(rank)

    def ranks_on(self, hosts: Iterable[int]) -> list[int]:
        return [rank for host in hosts for rank in self.hosts[host]]

    def by_rank(self) -> Tree:
        """The contract's order."""
        return Tree(range(self.size))

    def by_host(self) -> Tree:
        """An order in which each host is a subtree, for calls whose bits no order changes."""
        return Tree([host << self.size.bit_length() | r for r, host in enumerate(self.host_of)])


class Round(NamedTuple):
    """One exchange of a small call. Each doubles the hosts that a host has heard of."""

    to: int
    source: int
    hosts_sent: list[int]
    hosts_received: list[int]
    nodes_sent: list[Node]
    nodes_received: list[Node]


class Stage(NamedTuple):
    """One exchange of a large call: a team of hosts splits its range, and each keeps one part."""

    team: list[int]
    seat: int
    """This host's index in the team."""
    first: int
    share: int
    """Part i starts at position `first + i * share`, of one position for each host."""
    nodes: list[list[Node]]
    """What each of the team holds before."""
    merged: list[Node]
    """What all of it hold after."""

    @property
    def others(self) -> list[int]:
        """The other seats, in an order that differs for each so that none is swamped."""
        return [(self.seat + step) % len(self.team) for step in range(1, len(self.team))]


class Routes:
    def __init__(self, placement: Placement, tree: Tree) -> None:
        self.placement = placement
        self.tree = tree
        self._count = len(placement.hosts)

    def held_by(self, hosts: Iterable[int]) -> list[Node]:
        return self.tree.cover(self.placement.ranks_on(hosts))

    @cached_property
    def host_nodes(self) -> list[list[Node]]:
        return [self.held_by([host]) for host in range(self._count)]

    @cached_property
    def rounds(self) -> list[Round]:
        """Recursive doubling, or Bruck's dissemination where hosts are not a power of two."""
        count, host = self._count, self.placement.host

        def ahead(start: int, distance: int) -> int:
            return start ^ distance if count.bit_count() == 1 else (start + distance) % count

        def news(receiver: int, distance: int) -> list[int]:
            return [ahead(receiver, far) for far in range(distance, min(2 * distance, count))]

        def useful(sender: int, hosts: list[int], distance: int) -> list[Node]:
            # The sender's subtrees may take in ranks that the receiver has too, which is harmless.
            wanted = {self.tree.leaf(rank).start for rank in self.placement.ranks_on(hosts)}
            held = self.held_by(ahead(sender, near) for near in range(distance))
            return [node for node in held if not wanted.isdisjoint(range(*node))]

        rounds = []
        for distance in (1 << n for n in range((count - 1).bit_length())):
            source = ahead(host, distance)
            to = source if count.bit_count() == 1 else ahead(host, -distance)
            sent, received = news(to, distance), news(host, distance)
            nodes = useful(host, sent, distance), useful(source, received, distance)
            rounds.append(Round(to, source, sent, received, *nodes))
        return rounds

    @cached_property
    def stages(self) -> list[Stage]:
        """Recursive halving as far as it goes, then one exchange among all that are left."""
        host, stages, first = self.placement.host, [], 0
        for span, radix in self._splits:
            seat, share = host // span % radix, self._count // (span * radix)
            team = [host + (other - seat) * span for other in range(radix)]
            nodes = [self._held_around(each, span) for each in team]
            stages.append(
                Stage(team, seat, first, share, nodes, self._held_around(host, span * radix))
            )
            first += seat * share
        return stages

    @cached_property
    def owners(self) -> list[int]:
        """For each position, the host that has it after the last stage."""

        def seats(host: int) -> list[int]:
            return [host // span % radix for span, radix in self._splits]

        return sorted(range(self._count), key=seats)

    def seat_of(self, host: int, stage: int) -> int:
        span, radix = self._splits[stage]
        return host // span % radix

    @cached_property
    def _splits(self) -> list[tuple[int, int]]:
        """For each stage, how many neighbouring hosts are already reduced, and its team's size."""

        def mean_nodes(span: int) -> float:
            starts = range(0, self._count, span)
            return sum(len(self._held_around(host, span)) for host in starts) / len(starts)

        splits, span, most = [], 1, _MOST_GROWTH * mean_nodes(1)
        while span < self._count:
            left = self._count // span
            radix = 2 if left % 2 == 0 and mean_nodes(2 * span) <= most else left
            splits.append((span, radix))
            span *= radix
        return splits

    def _held_around(self, host: int, span: int) -> list[Node]:
        return self.held_by(range(host - host % span, host - host % span + span))
