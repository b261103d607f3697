"""Writing one rank's program for a call: its steps, and the buffers that they use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..native.programs import (
    ABSOLUTE,
    APPLY,
    AWAIT,
    COPY,
    EVERY_BEAT,
    FINISH,
    PLACES,
    RECEIVE,
    SEND,
    SIGNAL,
)
from ..native.records import LINE, WORD

ENDLESS = 1 << 62


@dataclass(slots=True, eq=False)
class Buffer:
    """Memory in which chunk c lies at `start + c % period * stride`."""

    base: int
    start: int
    stride: int = 0
    period: int = ENDLESS
    born: int | None = None
    """The phase that made it, if it is private. Its last use then sets its period."""


class Spot(NamedTuple):
    """A byte of a buffer."""

    buffer: Buffer
    offset: int = 0

    def plus(self, nbytes: int) -> "Spot":
        return Spot(self.buffer, self.offset + nbytes)


class Extent(NamedTuple):
    """Of chunk c, `min(width, limit - c * stride)` elements."""

    width: int
    limit: int = ENDLESS
    stride: int = 0

    def pieces(self, most: int) -> Iterator[tuple[int, "Extent"]]:
        """The fewest nearly equal extents of up to `most` elements, each with its first index."""
        count = -(-self.width // most)
        for piece in range(count):
            start, stop = (self.width * edge // count for edge in (piece, piece + 1))
            yield start, Extent(stop - start, self.limit - start, self.stride)


class Site(NamedTuple):
    """What a rank's programs run on."""

    addresses: Sequence[tuple[int, int]]
    """For each rank, its MPI rank and the tag that it receives on."""
    rank: int
    flags: dict[int, int]
    """For each rank of this host, the address of its shared count of beats."""
    slots: dict[int, int]
    """For each rank of this host, the address of its shared room for a small call."""
    staging: range
    """The addresses of the host's shared room for large calls."""


class Step(NamedTuple):
    action: int
    phase: int
    subject: int
    detail: int
    extent: Extent
    scale: int
    spots: tuple[Spot, ...]


ONCE = Extent(1)


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // LINE) * LINE


def fixed(address: int) -> Spot:
    return Spot(Buffer(ABSOLUTE, address))


class Writer:
    """The steps for one chunk. Chunks follow each other a phase apart, so phases overlap."""

    def __init__(self, site: Site, chunks: int = 1) -> None:
        self.site = site
        self.chunks = chunks
        self.phase = 0
        self._drained = False
        self.steps: list[Step] = []
        self._private: list[Buffer] = []
        self._unfinished: list[Step] = []
        self._staged = site.staging.start

    def private(self, nbytes: int) -> Spot:
        self._private.append(Buffer(ABSOLUTE, 0, whole_lines(nbytes), 1, self.phase))
        return Spot(self._private[-1])

    def shared(self, nbytes: int, phases: int) -> Spot:
        """Room that lasts for `phases`. All ranks of the host must ask for the same, in order."""
        buffer = Buffer(ABSOLUTE, self._staged, whole_lines(nbytes), min(phases, self.chunks))
        self._staged += buffer.stride * buffer.period
        assert self._staged <= self.site.staging.stop
        return Spot(buffer)

    def copy(self, source: Spot, target: Spot, extent: Extent, itemsize: int) -> None:
        self._add(COPY, (source, target), extent, itemsize)

    def apply(
        self, kernel: int, spots: tuple[Spot, ...], extent: Extent, scale: int, ranks: int
    ) -> None:
        self._add(APPLY, spots, extent, scale, kernel, ranks)

    def send(self, peer: int, data: Spot, extent: Extent, itemsize: int) -> None:
        self._begin(SEND, data, extent, itemsize, *self.site.addresses[peer])

    def receive(self, peer: int, data: Spot, extent: Extent, itemsize: int) -> None:
        addresses = self.site.addresses
        self._begin(
            RECEIVE, data, extent, itemsize, addresses[peer][0], addresses[self.site.rank][1]
        )

    def finish(self) -> None:
        """Wait for the sends and receives that have begun."""
        for begun in self._unfinished:
            data, request = begun.spots
            self._add(FINISH, (request, data), begun.extent, begun.scale)
        self._unfinished = []

    def mark(self, action: int, spot: Spot) -> None:
        """Take a step on a note or a flag."""
        self._add(action, (spot,), ONCE, 1)

    def next_phase(self, publish: bool = False) -> None:
        """Finish what has begun, a beat later. To `publish`, wait until the host has got here."""
        if publish and self.chunks == 1:
            self._meet()
        self.phase += 1
        self.finish()

    def drain(self) -> None:
        """Let the steps that follow run once, when all chunks have passed."""
        self.phase += self.chunks
        self._drained = True

    def pack(self, scratch: Callable[[int], int]) -> tuple[np.ndarray, int]:
        """The steps' words, and the number of beats. `scratch(nbytes)` is an address to work at."""
        beats = self.phase + (1 if self._drained else self.chunks)
        if self.chunks > 1:
            # With the host's ranks in step, no chunk takes the place of one that is still read.
            self.phase = EVERY_BEAT
            self._meet()
        address = scratch(sum(buffer.stride * buffer.period for buffer in self._private))
        for buffer in self._private:
            buffer.start = address
            address += buffer.stride * buffer.period
        words: list[int] = []
        for action, phase, subject, detail, extent, scale, spots in self.steps:
            words += (action, phase, subject, detail, *extent, scale)
            for buffer, offset in spots:
                words += (buffer.base, buffer.start + offset, buffer.stride, buffer.period)
            words += (ABSOLUTE, 0, 0, 1) * (PLACES - len(spots))
        return np.array(words, np.int64), beats

    def _meet(self) -> None:
        flags, rank = self.site.flags, self.site.rank
        if len(flags) > 1:
            self.mark(SIGNAL, fixed(flags[rank]))
            for mate in flags.keys() - {rank}:
                self.mark(AWAIT, fixed(flags[mate]))

    def _begin(
        self, action: int, data: Spot, extent: Extent, itemsize: int, peer: int, tag: int
    ) -> None:
        if extent.width and itemsize:
            self._add(action, (data, self.private(WORD)), extent, itemsize, peer, tag)
            self._unfinished.append(self.steps[-1])

    def _add(
        self,
        action: int,
        spots: tuple[Spot, ...],
        extent: Extent,
        scale: int,
        subject: int = 0,
        detail: int = 0,
    ) -> None:
        if not (extent.width and scale):
            return
        if self.chunks > 1:
            for buffer, _ in spots:
                if buffer.born is not None:
                    buffer.period = min(self.phase - buffer.born + 1, self.chunks)
        self.steps.append(Step(action, self.phase, subject, detail, extent, scale, spots))
