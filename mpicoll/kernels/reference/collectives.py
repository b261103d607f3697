"""Every collective as plain exchanges between ranks, a bounded chunk at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...arrays import as_bytes
from ...backend import Call
from ...dtypes import DType
from ...settings import Settings
from ...transport.group import RingGroup
from ..channel import Channel
from .numerics import fold
from .summation import SUMMATION

_MOVE_CHUNK = 2 << 20
"""Over before a wait begins to sleep, which would slow MPI: it moves data only while polled."""
_FOLD_CHUNK = 512 << 10
_FOLD_MEMORY = 16 << 20
_NO_BYTES = np.empty(0, np.uint8)


class Reference(Channel):
    summary = "NumPy over MPI"
    summation = SUMMATION

    def __init__(self, group: RingGroup, settings: Settings | None = None) -> None:
        super().__init__(group)
        chunk = (settings or group.ring.settings).chunk
        self._move_chunk = chunk(_MOVE_CHUNK)
        self._fold_chunk = chunk(min(_FOLD_CHUNK, _FOLD_MEMORY // group.size))
        self._others = [rank for rank in range(group.size) if rank != group.rank]
        self._spare = _NO_BYTES

    def close(self) -> None:
        self._spare = _NO_BYTES

    def agree(self, signature: int) -> bool:
        # After each round a rank speaks for twice as many of the ranks below it.
        rank, size = self.group.rank, self.group.size
        agreed, distance = True, 1
        while distance < size:
            mine, theirs = np.array([signature, agreed], np.int64), np.empty(2, np.int64)
            self.group.transfer(
                [((rank + distance) % size, mine)], [((rank - distance) % size, theirs)]
            )
            agreed = agreed and theirs.tolist() == [signature, True]
            distance *= 2
        return agreed

    def barrier(self, call: Call, x: None, out: None) -> None:
        """The agreement is all there is to it."""

    def reduce_scatter(self, call: Call, x: Any, out: Any) -> None:
        for _ in self._reduce_blocks(call, [x[part] for part in call.sends], out):
            pass

    def scan(self, call: Call, x: Any, out: Any) -> None:
        assert call.reduction is not None
        rank, size = self.group.rank, self.group.size
        sources = call.collective.sources(rank, size, 0)
        step = self._fold_chunk // call.dtype.itemsize
        for start in range(0, call.block, step):
            own = x[start : start + step]
            parts = list(self._inbox(len(own), call.dtype))
            parts[rank] = own
            self._exchange(dict.fromkeys(range(rank + 1, size), own), dict(enumerate(parts[:rank])))
            if sources:
                fold(parts[: len(sources)], call.reduction, out[start : start + step])

    def _move(self, call: Call, x: Any, out: Any) -> None:
        rank, size = self.group.rank, self.group.size
        may_alias = x is not None and out is not None and np.may_share_memory(x, out)
        for step in range(size):
            # Each step pairs the ranks off, so a block has left before its place is needed.
            peer = (step - rank) % size
            outgoing = _NO_BYTES if x is None else as_bytes(x[call.sends[peer]])
            incoming = _NO_BYTES if out is None else as_bytes(out[call.receives[peer]])
            if peer == rank:
                incoming[:] = outgoing
                continue
            for start in range(0, max(len(outgoing), len(incoming)), self._move_chunk):
                chunk = slice(start, start + self._move_chunk)
                send, receive = outgoing[chunk], incoming[chunk]
                if may_alias and np.may_share_memory(send, receive):
                    send = send.copy()
                self._exchange({peer: send}, {peer: receive})

    def broadcast(self, call: Call, x: Any, out: Any) -> None:
        # A binomial tree: counting from the root, a rank's parent lacks its highest bit.
        size = self.group.size
        place = (self.group.rank - call.root) % size
        bit = 1 << place.bit_length()
        parent = (place - bit // 2 + call.root) % size
        children = [
            (place + (bit << n) + call.root) % size
            for n in range(size.bit_length())
            if place + (bit << n) < size
        ]
        data = as_bytes(out if place else x)
        for start in range(0, len(data), self._move_chunk):
            chunk = data[start : start + self._move_chunk]
            if place:
                self._exchange({}, {parent: chunk})
            self._exchange(dict.fromkeys(children, chunk), {})
        if not place:
            as_bytes(out)[:] = data

    def reduce(self, call: Call, x: np.ndarray, out: Any) -> None:
        # Each rank reduces one block, and hands each chunk of it to those who want the result.
        rank, size = self.group.rank, self.group.size
        length = -(-len(x) // size)
        blocks = [slice(peer * length, (peer + 1) * length) for peer in range(size)]
        wanting = [r for r in self._others if r == call.root or not call.collective.to_root]
        own = None if out is None else out[blocks[rank]]
        for chunk, reduced in self._reduce_blocks(call, [x[block] for block in blocks], own):
            gathered = {} if out is None else {r: out[blocks[r]][chunk] for r in self._others}
            self._exchange(dict.fromkeys(wanting, reduced), gathered)

    allreduce, reduce_scatterv, exscan = reduce, reduce_scatter, scan
    allgather = gather = scatter = alltoall = _move
    allgatherv = gatherv = scatterv = alltoallv = _move

    def _reduce_blocks(
        self, call: Call, blocks: list[np.ndarray], out: np.ndarray | None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Reduce all ranks' block for this rank, yielding each chunk's place and values."""
        assert call.reduction is not None
        rank, longest = self.group.rank, max(map(len, blocks))
        step = self._fold_chunk // call.dtype.itemsize
        inbox = self._inbox(min(step, longest), call.dtype)
        for start in range(0, longest, step):
            chunk = slice(start, start + step)
            own = blocks[rank][chunk]
            parts = list(inbox[:, : len(own)])
            reduced = parts[rank] if out is None else out[chunk]
            parts[rank] = own
            self._exchange(
                {peer: blocks[peer][chunk] for peer in self._others},
                {peer: parts[peer] for peer in self._others},
            )
            fold(parts, call.reduction, reduced)
            yield chunk, reduced

    def _inbox(self, length: int, dtype: DType) -> np.ndarray:
        """A row for each rank. Kept between calls, as fresh pages cost more than the sums do."""
        nbytes = self.group.size * length * dtype.itemsize
        if len(self._spare) < nbytes:
            self._spare = np.empty(nbytes, np.uint8)
        return self._spare[:nbytes].view(dtype).reshape(self.group.size, length)

    def _exchange(self, sends: dict[int, np.ndarray], receives: dict[int, np.ndarray]) -> None:
        self.group.transfer(
            [item for item in sends.items() if item[1].size],
            [item for item in receives.items() if item[1].size],
        )
