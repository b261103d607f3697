"""Reductions with the reference's bits, for which the vendor's library only moves data.

Each rank gets one block from every rank, folds them, and hands the result to those who want it.
That sends the bytes of a ring allreduce. What travels does not depend on who folds, so each rank
uses the best that its arrays' library has.
"""

from dataclasses import replace
from typing import Any

from ...backend import NOTHING, Call
from ...collectives import ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, GATHER, GATHERV, Collective
from ...transport.group import RingGroup
from ..reference.numerics import fold
from .array import DeviceArray
from .connection import VendorConnection
from .folding import row_dtype
from .memory import DeviceMemory
from .trials import verdict_on

CHUNK_BYTES = 64 << 20
"""The most that a rank receives and folds at a time."""
_ALIGNMENT = 16
"""The libraries move data fastest in words of so many bytes."""

Parts = tuple[slice, ...]


class ExactReduction:
    """One call, on two or more ranks. It has a method for each collective that it runs."""

    def __init__(
        self, group: RingGroup, connection: VendorConnection, memory: DeviceMemory, call: Call
    ) -> None:
        assert call.reduction is not None
        self._rank, self._size = group.rank, group.size
        self._connection, self._memory = connection, memory
        self._call, self._reduction = call, call.reduction
        self._on_device = verdict_on(memory.library, call.dtype, call.reduction).on_device
        self._word = max(1, _ALIGNMENT // call.dtype.itemsize)
        most = group.ring.settings.chunk(CHUNK_BYTES) // (group.size * call.dtype.itemsize)
        self._step = max(1, most // self._word) * self._word
        self._inbox: DeviceArray | None = None

    def reduce_scatter(self, x: DeviceArray, out: DeviceArray) -> None:
        for start in range(0, self._call.block, self._step):
            chunk = slice(start, start + self._step)
            spans = (range(part.start, part.stop)[chunk] for part in self._call.sends)
            self._fold(x, tuple(slice(each.start, each.stop) for each in spans), out[chunk])

    reduce_scatterv = reduce_scatter

    def allreduce(self, x: DeviceArray, out: DeviceArray) -> None:
        self._reduce(x, out, ALLGATHER, ALLGATHERV)

    def reduce(self, x: DeviceArray, out: DeviceArray | None) -> None:
        self._reduce(x, out, GATHER, GATHERV)

    def _reduce(self, x: DeviceArray, out: Any, even: Collective, uneven: Collective) -> None:
        size, root = self._size, self._call.root
        for start in range(0, x.size, size * self._step):
            source = x[chunk := slice(start, start + size * self._step)]
            result = None if out is None else out[chunk]
            blocks = self._blocks(source.size)
            own = self._fold(source, blocks, None if result is None else result[blocks[self._rank]])
            wanted = (peer == root or not even.to_root for peer in range(size))
            sends = tuple(slice(0, own.size) if each else NOTHING for each in wanted)
            self._move(uneven if source.size % size else even, sends, blocks, own, result)

    def _blocks(self, length: int) -> Parts:
        block, rest = divmod(length, self._size)
        if rest:
            block = (block // self._word + 1) * self._word
        ends = [min(rank * block, length) for rank in range(self._size + 1)]
        return tuple(map(slice, ends, ends[1:]))

    def _fold(self, x: DeviceArray, blocks: Parts, own: DeviceArray | None) -> DeviceArray:
        """Reduce all ranks' block for this one, into `own` if there is a place for it."""
        memory, dtype, size = self._memory, self._call.dtype, self._size
        lengths = [block.stop - block.start for block in blocks]
        length, seen = lengths[self._rank], row_dtype(dtype, self._reduction)
        shape = size, length * dtype.itemsize // seen.itemsize
        if self._inbox is None or self._inbox.shape != shape:
            self._inbox = memory.scratch(shape, seen)
        rows = self._inbox.view(dtype)
        places = tuple(slice(rank * length, (rank + 1) * length) for rank in range(size))
        is_even = min(lengths) * size == x.size
        self._move(ALLTOALL if is_even else ALLTOALLV, blocks, places, x, rows)
        own = rows[:length] if own is None else own
        if length and not (self._on_device and memory.compute(self._on_device, own, self._inbox)):
            parts = list(memory.to_host(rows).reshape(size, length))
            fold(parts, self._reduction, parts[0])
            memory.copy(own, parts[0])
        return own

    def _move(
        self, collective: Collective, sends: Parts, receives: Parts, x: Any, out: Any
    ) -> None:
        block = receives[0].stop - receives[0].start
        step = replace(
            self._call, collective=collective, sends=sends, receives=receives, block=block
        )
        self._connection.move(step, x, out, self._memory)
