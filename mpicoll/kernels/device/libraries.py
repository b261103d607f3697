"""What each array library lends on a device: its current stream, its allocator and its kernels."""

import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from ...collectives import Shape
from ...dtypes import DType
from . import dlpack
from .array import DeviceArray
from .binding import DEFAULT_STREAM
from .dlpack import ArrayDescription


class ArrayLibrary:
    """An array library on one device. This base is mpicoll's own arrays, which have no kernels."""

    name = "mpicoll"
    module: Any = None
    """Where its kernels are, if it has any."""
    foreign = False
    """Whether its streams are unknown, so that only finished results are safe with it."""
    dtypes: Collection[DType] = ()
    """Those it makes tensors of. If none, memory comes from mpicoll's pool."""
    computes = False
    """Whether it can copy, convert and divide arrays that are not its own."""
    has_integer_kernels = False
    """Whether it can also index them and work on their bits."""
    switches_streams = False
    """Whether one thread can run its kernels on another stream without affecting the others."""

    def __init__(self, kind: str, ordinal: int) -> None:
        self.kind, self.ordinal = kind, ordinal
        self.device: Any = None
        """The runtime's Device, once an array has been seen there."""

    def current_stream(self) -> int:
        """The library's handle for the calling thread's compute stream."""
        return DEFAULT_STREAM

    def stream(self) -> int:
        """That stream or one in order with it, by a handle that holds on any thread."""
        return int(self.device.binding.shared_stream(self.current_stream()))

    def holds(self, dtype: DType) -> bool:
        """Whether it has tensors whose bytes are those of a NumPy array of `dtype`."""
        return dtype in self.dtypes

    def using(self, stream: int) -> AbstractContextManager[Any]:
        """Have the library work on this device and, if it switches streams, on `stream`."""
        return nullcontext()

    def describe(self, tensor: Any) -> ArrayDescription:
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        """A new tensor and its address."""
        raise NotImplementedError

    def tensor(self, array: DeviceArray) -> Any:
        """The memory of `array` as the library's tensor, or None if it has no such tensors."""
        return None

    def assign(self, target: Any, source: Any) -> None:
        """Copy between tensors, converting as C does."""
        raise NotImplementedError

    def converted(self, tensor: Any, dtype: DType) -> Any:
        """The values of `tensor` in `dtype`."""
        theirs = self._dtype(dtype)
        return tensor if tensor.dtype == theirs else tensor.astype(theirs)

    def reinterpreted(self, tensor: Any, dtype: DType) -> Any:
        """The bytes of a dense `tensor` as a `dtype` of the same size."""
        return tensor.view(self._dtype(dtype))

    def replaced(self, rows: Any, mask: Any, number: int) -> Any:
        """Rows of integers, with `number` where `mask` is set."""
        return self.module.where(mask, self.module.full_like(rows[:, :1], number), rows)

    def operand(self, tensor: Any, number: int) -> Any:
        """`number` as the bitwise operators of `tensor` take it."""
        return number

    def plain_arithmetic(self) -> AbstractContextManager[Any]:
        """Set aside any mode of the program's that changes what the kernels compute."""
        return nullcontext()

    def _dtype(self, dtype: DType) -> Any:
        return dtype

    def wrap(self, array: DeviceArray) -> Any:
        """A new result in the caller's type, or as it is if the library lacks its dtype."""
        tensor = self.tensor(array) if array.tensor is None else array.tensor
        return array if tensor is None else tensor


class ForeignLibrary(ArrayLibrary):
    """Any other producer of DLPack or of the CUDA array interface."""

    foreign = True

    def __init__(self, kind: str, ordinal: int, package: str) -> None:
        super().__init__(kind, ordinal)
        self.name = package

    def wrap(self, array: DeviceArray) -> Any:
        for name in (f"{self.name}.numpy", self.name):
            if hasattr(module := sys.modules.get(name), "from_dlpack") and dlpack.can_export(array):
                return module.from_dlpack(array)  # type: ignore[union-attr]
        return array


own = cache(ArrayLibrary)
foreign = cache(ForeignLibrary)
