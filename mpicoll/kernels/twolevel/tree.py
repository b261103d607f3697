"""The order of a reduction, as a binary tree over the ranks."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Node(NamedTuple):
    """A subtree, by the positions of its leaves."""

    start: int
    stop: int

    @property
    def is_leaf(self) -> bool:
        return self.stop - self.start == 1


class Tree:
    """Each rank has a key, and ranks whose keys share more leading bits meet sooner."""

    def __init__(self, keys: Sequence[int]) -> None:
        self._keys = sorted(keys)
        self._positions = [bisect_left(self._keys, key) for key in keys]
        self.root = Node(0, len(keys))

    def leaf(self, rank: int) -> Node:
        return Node(self._positions[rank], self._positions[rank] + 1)

    def children(self, node: Node) -> tuple[Node, Node]:
        first, last = self._keys[node.start], self._keys[node.stop - 1]
        bit = (first ^ last).bit_length() - 1
        middle = bisect_left(self._keys, last >> bit << bit, *node)
        return Node(node.start, middle), Node(middle, node.stop)

    def cover(self, ranks: Iterable[int]) -> list[Node]:
        """The fewest subtrees that hold just `ranks`: as far as those can be reduced alone."""
        positions = sorted(self._positions[rank] for rank in ranks)

        def within(node: Node) -> Iterator[Node]:
            count = bisect_left(positions, node.stop) - bisect_left(positions, node.start)
            if count == node.stop - node.start:
                yield node
            elif count:
                for child in self.children(node):
                    yield from within(child)

        return list(within(self.root))
