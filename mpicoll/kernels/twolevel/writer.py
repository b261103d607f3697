"""Writing one rank's program for a call: its steps, and the buffers that they use."""

from collections.abc import Callable, Iterable, Sequence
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
    UNBOUND,
)
from ..native.records import LINE, WORD
from .lengths import Amount, link, most
from .routes import Placement

ENDLESS = 1 << 62


@dataclass(slots=True, eq=False)
class Buffer:
    """Memory in which chunk c lies at `start + c % period * stride`."""

    base: int
    start: Amount
    stride: Amount = 0
    period: int = ENDLESS
    born: Amount | None = None
    """The phase that made it, if it is private. Its last use then sets its period."""


class Spot(NamedTuple):
    """A byte of a buffer."""

    buffer: Buffer
    offset: Amount = 0

    def plus(self, nbytes: Amount) -> "Spot":
        return Spot(self.buffer, self.offset + nbytes)


class Extent(NamedTuple):
    """Of chunk c, `min(width, limit - c * stride)` elements."""

    width: Amount
    limit: Amount = ENDLESS
    stride: Amount = 0


class Site(NamedTuple):
    """What a rank's programs run on."""

    addresses: Sequence[tuple[int, int]]
    """For each rank, its MPI rank and the tag that it receives on."""
    flags: dict[int, int]
    """For each rank of this host, the address of its shared count of beats."""
    slots: dict[int, int]
    """For each rank of this host, the address of its shared room for a small call."""
    rooms: dict[int, range]
    """For each rank of this host, the addresses of shared room that only it writes to."""
    staging: range
    """The addresses of the room for large calls that all of the host write to."""


class Instruction(NamedTuple):
    """A `programs.Step` whose buffers have no addresses yet."""

    action: int
    phase: Amount
    subject: int
    detail: int
    extent: Extent
    scale: int
    longest: int
    spots: tuple[Spot, ...]


ONCE = Extent(1)


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // LINE) * LINE


def fixed(address: int) -> Spot:
    return Spot(Buffer(ABSOLUTE, address))


class Writer:
    """The steps for one chunk. Chunks follow each other a phase apart, so phases overlap."""

    def __init__(
        self, site: Site, placement: Placement, chunks: Amount = 1, longest: int = ENDLESS
    ) -> None:
        """What is sent goes in nearly equal messages of up to `longest` bytes."""
        self.site, self._placement = site, placement
        self.chunks, self._most_chunks = chunks, most(chunks)
        self._longest = longest
        self.phase: Amount = 0
        self._drained = False
        self.steps: list[Instruction] = []
        self._private: list[Buffer] = []
        self._unfinished: list[Instruction] = []
        self._staged = site.staging.start

    def private(self, nbytes: Amount) -> Spot:
        self._private.append(Buffer(ABSOLUTE, 0, whole_lines(most(nbytes)), 1, self.phase))
        return Spot(self._private[-1])

    def shared(self, nbytes: Amount, phases: int) -> Spot:
        """Room that lasts for `phases`. All ranks of the host must ask for the same, in order."""
        if len(self._placement.mates) == 1:
            return self.private(nbytes)
        spot, self._staged = self._carve(
            range(self._staged, self.site.staging.stop), nbytes, phases
        )
        return spot

    def room_of(self, mate: int, nbytes: Amount, phases: int) -> Spot:
        """A program's one buffer in the memory of `mate`, which writes it for the others."""
        return self._carve(self.site.rooms[mate], nbytes, phases)[0]

    def copy_runs(
        self, source: Spot, target: Spot, runs: Iterable[tuple[Amount, Amount, Amount]]
    ) -> None:
        """Copy each run of (source offset, target offset, bytes), joining those that touch."""
        joined: list[list[Amount]] = []
        for origin, destination, length in runs:
            last = joined[-1] if joined else None
            if last and (origin, destination) == (last[0] + last[2], last[1] + last[2]):
                last[2] += length
            elif length:
                joined.append([origin, destination, length])
        for origin, destination, length in joined:
            self.copy(source.plus(origin), target.plus(destination), Extent(length), 1)

    def copy(self, source: Spot, target: Spot, extent: Extent, itemsize: int) -> None:
        self._add(COPY, (source, target), extent, itemsize)

    def apply(
        self, kernel: int, spots: tuple[Spot, ...], extent: Extent, scale: int, ranks: int
    ) -> None:
        self._add(APPLY, spots, extent, scale, kernel, ranks)

    def send(self, peer: int, data: Spot, extent: Extent, itemsize: int) -> None:
        self._begin(SEND, data, extent, itemsize, *self.site.addresses[peer])

    def receive(self, peer: int, data: Spot, extent: Extent, itemsize: int) -> None:
        addresses, rank = self.site.addresses, self._placement.rank
        self._begin(RECEIVE, data, extent, itemsize, addresses[peer][0], addresses[rank][1])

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
        if publish and self._most_chunks == 1:
            self._meet()
        self.phase += 1
        self.finish()

    def drain(self) -> None:
        """Let the steps that follow run once, when all chunks have passed."""
        self.phase += self.chunks
        self._drained, self._longest = True, ENDLESS

    @property
    def beats(self) -> Amount:
        return self.phase + (1 if self._drained else self.chunks)

    def pack(self, scratch: Callable[[int], int]) -> tuple[np.ndarray, np.ndarray]:
        """The program's words and terms. `scratch(nbytes)` is an address to work at."""
        words: list[Amount] = [1, UNBOUND, 0, self.chunks, self.beats]
        words += [0] * len(self._placement.mates)
        if self._most_chunks > 1:
            # With the host's ranks in step, no chunk takes the place of one that is still read.
            self.phase = EVERY_BEAT
            self._meet()
        address = scratch(sum(most(buffer.stride) * buffer.period for buffer in self._private))
        for buffer in self._private:
            buffer.start = address
            address += most(buffer.stride) * buffer.period
        for action, phase, subject, detail, extent, scale, longest, spots in self.steps:
            words += (action, phase, subject, detail, *extent, scale, longest)
            for buffer, offset in spots:
                words += (buffer.base, buffer.start + offset, buffer.stride, buffer.period)
            words += (ABSOLUTE, 0, 0, 1) * (PLACES - len(spots))
        return link(words)

    def _carve(self, room: range, nbytes: Amount, phases: int) -> tuple[Spot, int]:
        """A buffer at the start of `room`, and where it ends."""
        stride, period = whole_lines(most(nbytes)), min(phases, self._most_chunks)
        assert stride * period <= len(room)
        return Spot(Buffer(ABSOLUTE, room.start, stride, period)), room.start + stride * period

    def _meet(self) -> None:
        """A few ranks watch each other. More report up a tree, and watch its top."""
        placement, flags = self._placement, self.site.flags
        is_flat = len(flags) <= placement.radix
        if len(flags) > 1:
            for child in () if is_flat else placement.children:
                self.mark(AWAIT, fixed(flags[child]))
            self.mark(SIGNAL, fixed(flags[placement.rank]))
            for mate in placement.mates if is_flat else placement.mates[:1]:
                if mate != placement.rank:
                    self.mark(AWAIT, fixed(flags[mate]))

    def _begin(
        self, action: int, data: Spot, extent: Extent, itemsize: int, peer: int, tag: int
    ) -> None:
        if extent.width and itemsize:
            requests = self.private(WORD * -(-most(extent.width) * itemsize // self._longest))
            self._add(action, (data, requests), extent, itemsize, peer, tag)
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
        if self._most_chunks > 1:
            for buffer, _ in spots:
                if buffer.born is not None:
                    buffer.period = min(most(self.phase - buffer.born) + 1, self._most_chunks)
        step = Instruction(action, self.phase, subject, detail, extent, scale, self._longest, spots)
        self.steps.append(step)
