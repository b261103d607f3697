"""An array in device memory: an address, a shape and strides. Nothing here touches the memory."""

import operator
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...collectives import Shape
from ...dtypes import DType
from . import dlpack
from .binding import DEFAULT_STREAM
from .runtime import Block


class Flags(NamedTuple):
    c_contiguous: bool
    """Unlike NumPy's, false where the elements are not aligned: a kernel cannot read those."""
    writeable: bool


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length or 1
    return tuple(reversed(strides))


class DeviceArray:
    """A view of device memory, which other libraries take by DLPack or the CUDA array interface."""

    __slots__ = (
        *("address", "dtype", "memory", "owner", "shape", "size", "strides", "tensor"),
        *("writeable", "_dense"),
    )

    def __init__(
        self,
        memory: Any,
        address: int,
        shape: Shape,
        dtype: DType,
        strides: Shape | None,
        owner: Any,
        writeable: bool = True,
    ) -> None:
        """`strides` count bytes, and None means C order. `owner` keeps the memory alive."""
        self.memory, self.address, self.owner, self.writeable = memory, address, owner, writeable
        self.shape, self.dtype, self.size = shape, dtype, prod(shape)
        self.tensor: Any = None
        """The framework's tensor that is exactly this array, if one is at hand."""
        dense = dense_strides(shape, dtype.itemsize) if len(shape) != 1 else (dtype.itemsize,)
        self._dense: bool = (
            strides is None
            or strides == dense
            or not self.size
            or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))
        )
        self.strides: Shape = dense if self._dense or strides is None else strides

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {self.shape} on {self.memory.device}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"{self!r} is not in host memory; use its .memory.to_host(array)")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flags(self) -> Flags:
        return Flags(self._dense and not self.address % self.dtype.alignment, self.writeable)

    @property
    def is_dense(self) -> bool:
        """Whether its bytes are one run, in C order."""
        return self._dense

    def span(self) -> tuple[int, int]:
        """The lowest address of any of its bytes, and the one after the highest."""
        if self._dense:
            return self.address, self.address + self.nbytes
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.itemsize

    def at(self, offset: int, shape: Shape, dtype: DType, strides: Shape | None) -> "DeviceArray":
        """Another view of the same memory, starting `offset` bytes on."""
        address = self.address + offset
        return DeviceArray(self.memory, address, shape, dtype, strides, self.owner, self.writeable)

    def __getitem__(self, key: Any) -> "DeviceArray":
        offset, shape, strides = 0, [], []
        for index, length, stride in zip(self._indices(key), self.shape, self.strides, strict=True):
            if isinstance(index, slice):
                chosen = range(length)[index]
                offset += chosen.start * stride if chosen else 0
                shape.append(len(chosen))
                strides.append(chosen.step * stride)
            else:
                offset += range(length)[operator.index(index)] * stride
        return self.at(offset, tuple(shape), self.dtype, tuple(strides))

    def reshape(self, *lengths: Any) -> "DeviceArray":
        shape = tuple(lengths[0] if lengths and isinstance(lengths[0], tuple | list) else lengths)
        if -1 in shape:
            rest = -prod(shape) or 1
            shape = tuple(self.size // rest if length == -1 else length for length in shape)
        if prod(shape) != self.size or not (self._dense or self.ndim == 1):
            raise ValueError(f"{self!r} with strides {self.strides} has no view of shape {shape}")
        strides = None if self._dense else dense_strides(shape, self.strides[0])
        return self.at(0, shape, self.dtype, strides)

    def transpose(self, *axes: int) -> "DeviceArray":
        order = axes or range(self.ndim)[::-1]
        shape, strides = (
            tuple(each[axis] for axis in order) for each in (self.shape, self.strides)
        )
        return self.at(0, shape, self.dtype, strides)

    def view(self, dtype: Any) -> "DeviceArray":
        """The bytes of a dense array, as a flat one of `dtype`."""
        dtype = np.dtype(dtype)
        if not self._dense or self.nbytes % dtype.itemsize:
            raise ValueError(f"{self!r} with strides {self.strides} has no view as {dtype}")
        return self.at(0, (self.nbytes // dtype.itemsize,), dtype, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self.memory.device
        return device.binding.dlpack_types[0], device.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only exported where it is, without a copy")
        memory = self._exported()
        if (default := memory.device.binding.default_stream) is None:
            memory.synchronize()
        elif stream != -1:
            reader = DEFAULT_STREAM if stream in (None, default) else stream
            memory.device.order(reader, after=memory.stream)
        return dlpack.export(self, self.__dlpack_device__())

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not (default := self.memory.device.binding.default_stream):  # It forbids stream 0.
            raise AttributeError("__cuda_array_interface__")
        return {
            "version": 3,
            "data": (self.address if self.size else 0, not self.writeable),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "strides": None if self._dense else self.strides,
            "stream": self._exported().stream or default,
        }

    def _exported(self) -> Any:
        if isinstance(self.owner, Block):
            self.owner.exported = True
        return self.memory.now()

    def _indices(self, key: Any) -> Iterator[Any]:
        keys = key if isinstance(key, tuple) else (key,)
        if Ellipsis not in keys:
            keys = (*keys, Ellipsis)
        if len(keys) > self.ndim + 1:
            raise IndexError(f"too many indices for {self!r}")
        for each in keys:
            yield from [slice(None)] * (self.ndim + 1 - len(keys)) if each is Ellipsis else [each]
