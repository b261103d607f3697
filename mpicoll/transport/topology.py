"""Whom a rank deals with directly, so that its share of a ring's chores grows as a logarithm."""

from typing import NamedTuple

_MOST_DIRECT = 16
"""Up to so many ranks, each deals with all others, which takes the fewest steps."""
_RADIX = 8


class Topology(NamedTuple):
    """A tree over aligned blocks of ranks, each led by its first. Rank 0 is the root.

    With a radix that is a power of two, each block is a subtree of the pairwise order.
    """

    size: int
    radix: int
    """0 if there is no tree."""

    @classmethod
    def of(cls, size: int, forced_radix: int | None = None) -> "Topology":
        if forced_radix:
            return cls(size, forced_radix if size > 2 else 0)
        return cls(size, _RADIX if size > _MOST_DIRECT else 0)

    def strides(self) -> list[int]:
        """The distance between siblings, at each level from the leaves up."""
        powers = (self.radix**level for level in range(self.size.bit_length()))
        return [stride for stride in powers if stride < self.size]

    def parent(self, rank: int) -> int | None:
        blocks = (stride * self.radix for stride in self.strides())
        return next((rank - rank % block for block in blocks if rank % block), None)

    def children(self, rank: int) -> list[int]:
        """In ascending order, which is from the lowest level up."""
        return [
            child
            for stride in self.strides()
            if rank % (block := stride * self.radix) == 0
            for child in range(rank + stride, min(rank + block, self.size), stride)
        ]

    def neighbours(self, rank: int) -> list[int]:
        """Those that always get this rank's farewell. Each has it for a neighbour in turn."""
        if not self.radix:
            return [other for other in range(self.size) if other != rank]
        steps = (step for stride in self.strides() for step in (stride, -stride))
        return sorted({(rank + step) % self.size for step in steps})
