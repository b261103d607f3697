"""How a list of arrays is grouped so that it can be reduced as a few."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..arrays import CPU, Operand
from .requests import Meeting, Request

NAME = "allreduce_many"
_BUCKET_BYTES = 1 << 20
_LARGEST_FUSED_BYTES = 64 << 10
"""A larger array goes alone, as copying it twice would take longer than a call of its own."""
_DEVICE_SCALE = 16
"""How much larger both are on a device, which copies faster and takes longer over a call."""


class Bucket(NamedTuple):
    indices: list[int]
    dtype: dtypes.DType
    length: int
    pieces: np.ndarray
    """Each array's index and bytes, for compiled code."""


class Grouping:
    """All that follows from the arrays' dtypes, shapes and devices, and the reduction."""

    def __init__(self, sources: list[Operand], reduction: str) -> None:
        self.reduction = reduction
        self.shapes = [each.data.shape for each in sources]
        self.dtypes = [dtypes.native(each.data.dtype) for each in sources]
        self.nbytes = np.array([each.data.nbytes for each in sources], np.int64)
        devices = [each.device for each in sources]
        described = zip(map(dtypes.encode, self.dtypes), self.shapes, devices, strict=True)
        self.meeting = Meeting(Request(NAME, reduction, arrays=tuple(described)))
        self.alone: list[int] = []
        self.buckets = [self._bucket(indices) for indices in self._group(devices)]

    def _group(self, devices: list[str]) -> Iterator[list[int]]:
        filling: dict[tuple[dtypes.DType, str], tuple[list[int], int]] = {}
        for i, (dtype, nbytes) in enumerate(zip(self.dtypes, self.nbytes.tolist(), strict=True)):
            kind, scale = (dtype, devices[i]), 1 if devices[i] == CPU else _DEVICE_SCALE
            if nbytes > _LARGEST_FUSED_BYTES * scale:
                self.alone.append(i)
                continue
            indices, filled = filling.pop(kind, ([], 0))
            indices.append(i)
            if filled + nbytes >= _BUCKET_BYTES * scale:
                yield indices
            else:
                filling[kind] = indices, filled + nbytes
        yield from (indices for indices, _ in filling.values())

    def _bucket(self, indices: list[int]) -> Bucket:
        dtype, nbytes = self.dtypes[indices[0]], self.nbytes[indices]
        pieces = np.stack([np.array(indices, np.int64), nbytes], axis=1)
        return Bucket(indices, dtype, int(nbytes.sum()) // dtype.itemsize, pieces)


def overwritten(inputs: np.ndarray, results: np.ndarray) -> list[int]:
    """The inputs that share bytes with another input's result. Both are rows of (start, stop)."""
    starts, stops = np.sort(results[results[:, 0] < results[:, 1]], axis=0).T
    met = np.searchsorted(starts, inputs[:, 1]) - np.searchsorted(stops, inputs[:, 0], "right")
    own = (results[:, 0] < inputs[:, 1]) & (inputs[:, 0] < results[:, 1])
    return list(np.flatnonzero(met > own).tolist())
