"""Which hosts talk to which, and which partial results they hold when they do."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from .tree import Node, Tree

RADIX = 8
"""On a host, a rank waits for up to RADIX - 1 others on each level of a tree."""
_FAN_OUT_LEVELS = 4
"""A block of hosts hands its values to at most 2**4 times as many hosts of the next."""


class Placement:
    """The ranks of each host, as one of them sees it. Hosts are numbered as they first appear."""

    def __init__(self, names: Sequence[Hashable], rank: int, radix: int = RADIX) -> None:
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
        self.radix = radix

    def branch(self, rank: int) -> list[int]:
        """The ranks of this host that `rank` speaks for in its tree, itself first."""
        seat, width = self.mates.index(rank), 1
        while width < len(self.mates) and seat % (width * self.radix) == 0:
            width *= self.radix
        return self.mates[seat : seat + width]

    @cached_property
    def children(self) -> list[int]:
        """The ranks that this one hears from directly."""
        below, found = self.branch(self.rank)[1:], []
        while below:
            found.append(below[0])
            below = below[len(self.branch(below[0])) :]
        return found

    def ranks_on(self, hosts: Iterable[int]) -> list[int]:
        return [rank for host in hosts for rank in self.hosts[host]]

    def by_rank(self) -> Tree:
        """The contract's order."""
        return Tree(range(self.size))

    def by_host(self) -> Tree:
        """An order in which each host is a subtree, for calls whose bits no order changes."""
        seats = {rank: seat for ranks in self.hosts for seat, rank in enumerate(ranks)}
        shift = self.size.bit_length()
        return Tree([host << shift | seats[rank] for rank, host in enumerate(self.host_of)])


class Round(NamedTuple):
    """One exchange of a small call. Each doubles the hosts that a host has heard of."""

    to: int
    source: int
    hosts_sent: list[int]
    hosts_received: list[int]
    nodes_sent: list[Node]
    nodes_received: list[Node]


class Leg(NamedTuple):
    """The values of some subtrees at some positions of a lane, which go to or come from `host`."""

    host: int
    positions: range
    nodes: list[Node]


class Stage(NamedTuple):
    """One exchange of a large call, after which each host keeps half as many positions."""

    level: int
    sends: list[Leg]
    receives: list[Leg]
    merged: list[Node]
    """What this host holds after, if it receives."""

    def leads(self, host: int, towards: int | None) -> bool:
        """Whether, taken backwards, it brings `host` what `towards` needs. None is all hosts."""
        return towards is None or host >> self.level == towards >> self.level


class Routes:
    def __init__(self, placement: Placement, tree: Tree) -> None:
        self.placement = placement
        self.tree = tree
        self._count = len(placement.hosts)
        self._levels = self._count.bit_length() - 1
        self.core = 1 << self._levels
        """The first so many hosts each end up with one position of a lane. Others are guests."""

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
        """Recursive halving in binary blocks: 13 hosts are blocks of 8, 4 and 1.

        A block and all after it are a subtree of the order. Once it has halved as far as it can,
        it hands its values to the first hosts of the block before, which carry them from there.
        So each host sends its array once, in a few messages, whatever the number of hosts.
        """
        return [self._stage(self.placement.host, level) for level in range(self._levels)]

    @cached_property
    def owners(self) -> list[int]:
        """For each position, the host that has it after the last stage."""
        return sorted(range(self.core), key=lambda host: self._kept(host, self._levels).start)

    @property
    def pair(self) -> tuple[int, int | None]:
        """The host whose position has this one's blocks, and the guest that shares it."""
        owner = self.placement.host % self.core
        return owner, owner + self.core if owner + self.core < self._count else None

    def _stage(self, host: int, level: int) -> Stage:
        block, after = self._block(host), level + 1
        if 1 << level < len(block):
            partner, kept = host ^ 1 << level, self._kept(host, after)
            sends = [Leg(partner, self._kept(partner, after), self._held(host, level))]
            receives = [Leg(partner, kept, self._held(partner, level))]
            if self._handed_over(block.stop) == after and host - block.start < 1 << after:
                guests = self._block(block.stop)
                tail = self.held_by(range(block.stop, self._count))
                receives.append(Leg(guests[host % len(guests)], kept, tail))
            return Stage(level, sends, receives, self._held(host, after))
        if self._handed_over(host) != after:
            return Stage(level, [], [], [])
        tail = self.held_by(range(block.start, self._count))
        takers = self._block(block.start - 1)[host % len(block) : 1 << after : len(block)]
        return Stage(level, [Leg(each, self._kept(each, after), tail) for each in takers], [], [])

    def _block(self, host: int) -> range:
        bits = (self._count ^ host).bit_length() - 1
        return range(host >> bits << bits, (host >> bits) + 1 << bits)

    def _handed_over(self, guest: int) -> int:
        """After how many stages the block before has the values of `guest`, if there is such."""
        if guest == self._count:
            return self._levels + 1
        block = self._block(guest)
        before = self._block(block.start - 1)
        return min(len(before), len(block) << _FAN_OUT_LEVELS).bit_length() - 1

    def _kept(self, host: int, level: int) -> range:
        """The positions of `host` after `level` stages."""
        first = sum(self.core >> bit + 1 for bit in range(level) if host >> bit & 1)
        return range(first, first + (self.core >> level))

    def _held(self, host: int, level: int) -> list[Node]:
        """The subtrees of `host` after `level` stages."""
        block, first = self._block(host), host >> level << level
        hosts = [*range(first, first + (1 << level))]
        if first == block.start and level >= self._handed_over(block.stop):
            hosts += range(block.stop, self._count)
        return self.held_by(hosts)
