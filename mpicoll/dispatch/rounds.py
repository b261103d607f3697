"""Reducing values that Python combines, in the pairwise order."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes, reductions
from ..arrays import as_bytes
from ..collectives import ALLGATHERV, ALLTOALLV, BROADCAST, GATHER, GATHERV, SCATTERV, Shape
from ..kernels.strings import BYTE
from .composites import Steps
from .objects import BROADCAST_OBJECT

MOST_AT_ONCE = 16 << 10
"""Up to so many bytes from all ranks, rank 0 makes a reduction alone, which takes fewer steps."""
_NO_BYTES = np.empty(0, BYTE)
_PROTOCOL = pickle.HIGHEST_PROTOCOL

Combine = Callable[[Any, Any], Any]


def reduce_short(steps: Steps, combine: Combine, x: np.ndarray, out: Any = None) -> Any:
    """The reduction on all ranks, of arrays within MOST_AT_ONCE."""
    if (rows := steps.run(GATHER, x[None], None, None, 0, 0)) is not None:
        x = steps.locally(reductions.in_pairs, combine, [rows[r, ...] for r in range(steps.size)])
    return steps.run(BROADCAST, x, out, None, 0)


def reduce_pickled(steps: Steps, combine: Combine, value: Any) -> Any:
    """The reduction on all ranks, for which `combine` sees only copies."""
    own = steps.locally(pickle.dumps, value, _PROTOCOL)
    pickles = steps.carry(GATHERV, own if len(own) * steps.size <= MOST_AT_ONCE else b"", 0)
    total = steps.locally(_fold, combine, pickles) if pickles and all(pickles) else b""
    if shared := steps.carry(BROADCAST_OBJECT, total, 0)[0]:
        return steps.finish(pickle.loads, shared)
    rounds = Rounds(steps, combine, PICKLES)
    # An odd rank only sends.
    return rounds.share(rounds.total(value if steps.rank & 1 else steps.locally(pickle.loads, own)))


def _fold(combine: Combine, pickles: list[bytes]) -> bytes:
    return pickle.dumps(reductions.in_pairs(combine, [*map(pickle.loads, pickles)]), _PROTOCOL)


class Codec(NamedTuple):
    """How the values of a reduction travel as bytes."""

    encode: Callable[[Any], np.ndarray]
    decode: Callable[[Any], Any]


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, _PROTOCOL), BYTE)


def bare(dtype: dtypes.DType, shape: Shape) -> Codec:
    """For arrays that all ranks know the shape of, at a tenth of what a pickle costs."""
    return Codec(lambda x: as_bytes(x.ravel()), lambda data: np.ndarray(shape, dtype, data))


PICKLES = Codec(_pickled, pickle.loads)


class Rounds:
    """The ranks share the work, in about log2(ranks) steps."""

    def __init__(self, steps: Steps, combine: Combine, codec: Codec) -> None:
        self._steps, self._combine = steps, partial(steps.locally, combine)
        self._encode, self._decode = codec

    def total(self, value: Any) -> Any:
        """The reduction, on rank 0."""
        rank, size = self._steps.rank, self._steps.size
        for distance in (1 << n for n in range((size - 1).bit_length())):
            sends = rank % (2 * distance) == distance
            for higher in self.shift(value, rank - distance if sends else None):
                value = self._combine(value, higher)
        return value

    def in_slices(self, value: np.ndarray) -> np.ndarray:
        """The reduction on all ranks, of which each makes one slice. For elementwise functions."""
        steps, flat = self._steps, value.reshape(-1)
        parts = steps.run(ALLTOALLV, flat, None, None, None, 0, 0).reshape(steps.size, -1)
        own = reductions.in_pairs(self._combine, list(parts))
        whole: np.ndarray = steps.run(ALLGATHERV, own, None, None, None, 0)
        return whole.reshape(value.shape)

    def prefix(self, value: Any) -> Any:
        """The reduction up to this rank. Each round doubles the block whose total it has."""
        rank, size, block = self._steps.rank, self._steps.size, self.copy(value)
        for distance in (1 << n for n in range((size - 1).bit_length())):
            # Only a whole block's total is needed, and only if some rank lies beyond it.
            is_needed = (rank | 2 * distance - 1) + 1 < size
            sends = is_needed or rank < rank ^ distance < size
            for other in self.shift(block, rank ^ distance if sends else None):
                if is_needed:
                    pair = self.copy(other), block
                    block = self._combine(*pair if rank & distance else pair[::-1])
                if rank & distance:
                    value = self._combine(other, value)
        return value

    def shift(self, value: Any, destination: int | None) -> list[Any]:
        """Send `value`, unless to None. Returns what has come: one value or none."""
        data = _NO_BYTES if destination is None else self._steps.locally(self._encode, value)
        counts = [0] * self._steps.size
        counts[destination or 0] = len(data)
        got = self._steps.run(ALLTOALLV, data, None, None, None, 0, 0, None, counts)
        return [self._steps.locally(self._decode, got)] if len(got) else []

    def share(self, value: Any) -> Any:
        """Rank 0's `value`."""
        data = _NO_BYTES if self._steps.rank else self._steps.locally(self._encode, value)
        shared = self._steps.run(BROADCAST_OBJECT, data, None, None, 0, 0)
        return self._steps.finish(self._decode, shared)

    def deal(self, values: Any) -> Any:
        """Item r of rank 0's `values`."""
        pickles = [] if self._steps.rank else [self._steps.locally(_pickled, v) for v in values]
        data, counts = np.concatenate([_NO_BYTES, *pickles]), list(map(len, pickles)) or None
        own = self._steps.run(SCATTERV, data, None, None, 0, 0, None, None, counts)
        return self._steps.finish(pickle.loads, own)

    def copy(self, value: Any) -> Any:
        return self._steps.locally(lambda: self._decode(self._encode(value).copy()))
