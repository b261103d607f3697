"""Finding the oldest message for a receive, or the reverse, however many are waiting."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

ANY = -(1 << 30)
"""As a source or tag: whichever comes. Not -1, which slips in as `rank - 1` on rank 0."""

T = TypeVar("T")
Pattern = tuple[int, int]
"""The source and tag that a receive asks for."""


def patterns(source: int, tag: int) -> tuple[Pattern, ...]:
    """All that a message from `source` with `tag` answers to."""
    if tag < 0:  # Negative tags are mpicoll's own, and never match ANY.
        return (source, tag), (ANY, tag)
    return (source, tag), (ANY, tag), (source, ANY), (ANY, ANY)


class Queue(Generic[T]):
    """Items in the order they came, each filed under some patterns."""

    def __init__(self) -> None:
        self.filed: dict[Pattern, OrderedDict[T, int]] = {}
        self._count = 0

    def add(self, item: T, under: Iterable[Pattern]) -> None:
        self._count += 1
        for pattern in under:
            if (line := self.filed.get(pattern)) is None:
                line = self.filed[pattern] = OrderedDict()
            line[item] = self._count

    def remove(self, item: T, under: Iterable[Pattern]) -> None:
        for pattern in under:
            del (line := self.filed[pattern])[item]
            if not line:
                del self.filed[pattern]

    def oldest(self, under: Iterable[Pattern]) -> T | None:
        found, earliest = None, self._count
        for pattern in under:
            if (line := self.filed.get(pattern)) and line[item := next(iter(line))] <= earliest:
                found, earliest = item, line[item]
        return found
