"""Arrays laid out in memory in the ways users lay them out, with guard bytes all around."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..arrays import as_bytes
from ..collectives import Shape
from ..dtypes import BFLOAT16, DType

LAYOUTS = (
    *("contiguous", "offset", "fortran", "strided", "reversed"),
    *("swapped", "unaligned", "read-only"),
)

GUARD_BYTE = 0xA5
_GUARD = 256
"""Elements before and after an array."""

Allocate = Callable[[int, DType], np.ndarray]


class Area:
    """Flat storage, filled with guard bytes, in the middle of which lies an array of `shape`."""

    def __init__(
        self, shape: Shape, dtype: DType, layout: str, allocate: Allocate = np.empty
    ) -> None:
        self._shape, self._layout = shape, layout
        self._step = 2 if layout == "strided" else 1
        if layout == "swapped" and dtype != BFLOAT16:
            dtype = dtype.newbyteorder()
        length = 2 * _GUARD + 1 + self._step * prod(shape)
        storage = allocate(length + 1, dtype)
        if layout == "unaligned":
            storage = as_bytes(storage)[1 : 1 + length * dtype.itemsize].view(dtype)
        self.storage = storage[:length]
        as_bytes(self.storage).fill(GUARD_BYTE)

    @staticmethod
    def longest(elements: int) -> int:
        """The most that any layout allocates for an array of so many elements."""
        return 2 * (_GUARD + 1 + elements)

    def view(self, storage: Any) -> Any:
        """The array, within the storage or anything of its length, such as a copy or a mask."""
        start = _GUARD + (self._layout == "offset")
        flat = storage[start : start + self._step * prod(self._shape) : self._step]
        if self._layout == "reversed":
            flat = flat[::-1]
        return flat.reshape(self._shape, order="F" if self._layout == "fortran" else "C")


def laid_out(values: np.ndarray, layout: str) -> np.ndarray:
    """A copy of `values` in `layout`."""
    area = Area(values.shape, values.dtype, layout)
    array = area.view(area.storage)
    array[...] = values
    array.flags.writeable = layout != "read-only"
    return array
