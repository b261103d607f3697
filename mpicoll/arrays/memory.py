"""How arrays are made, copied and read back in one place. The base class is host memory."""

from typing import Any

import numpy as np

from ..collectives import Shape
from ..dtypes import DType


class Memory:
    """Host memory. A device's subclass queues each step on the compute stream, in order.

    Its arrays have NumPy's `shape`, `dtype`, `size`, `nbytes`, `flags.c_contiguous`, `transpose`,
    indexing by integers and slices, and `reshape` where they are contiguous.
    """

    ordinal: int | None = None
    """Which of this process's devices it is."""

    def owns(self, value: Any) -> bool:
        """Whether `value` is one of its arrays. Only a new kind of device needs to tell."""
        return False

    def empty(self, shape: Shape, dtype: DType) -> Any:
        """A new C-contiguous array."""
        return np.empty(shape, dtype)

    def copy(self, target: Any, source: Any) -> None:
        """Copy by index, whatever the strides. `source` may be a NumPy array."""
        np.copyto(target, source)

    def take(self, array: Any, rows: np.ndarray) -> Any:
        """A new array of these `rows`, given on the host, with zeros for negative ones."""
        if array.flags.c_contiguous and len(array):  # np.take would copy all of any other.
            result = array.take(rows, 0, mode="clip")
            result[np.flatnonzero(rows < 0)] = np.zeros((), array.dtype)
        else:
            result = np.zeros((len(rows), *array.shape[1:]), array.dtype)
            result[rows >= 0] = array[rows[rows >= 0]]
        return result

    def overlap(self, first: Any, second: Any) -> int | None:
        """Bytes from the start of `first` to that of `second`, or None if they lie apart."""
        if not np.may_share_memory(first, second):
            return None
        return 0 if first is second else int(second.ctypes.data - first.ctypes.data)

    def bounds(self, array: Any) -> tuple[int, int]:
        """The addresses of an array's first byte, and of the one after its last."""
        return np.lib.array_utils.byte_bounds(array)

    def from_host(self, array: np.ndarray) -> Any:
        """A new C-contiguous array with the values of `array`."""
        return np.array(array, order="C")

    def to_host(self, array: Any) -> np.ndarray:
        """The values of `array`, once the compute stream has made them. It may be `array`."""
        return np.asarray(array)

    def view(self, buffer: Any, shape: Shape, dtype: DType, offset: int, strides: Shape) -> Any:
        """Part of the contiguous `buffer` as a caller would pass it. Both count bytes."""
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def synchronize(self) -> None:
        """Wait for the compute stream."""


HOST = Memory()
