"""Making, converting and reading back device arrays, in order on one stream."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from ... import dtypes
from ...arrays import adopt, as_bytes, is_on_device
from ...arrays.memory import Memory
from ...collectives import Shape
from ...dtypes import DType
from ..reference.numerics import standard_arithmetic
from . import strides
from .array import DeviceArray
from .known_libraries import library_of
from .libraries import ArrayLibrary
from .runtime import Device

PINNED_BYTES = 16 << 20
"""The most that crosses to or from the host in one piece."""
_BYTE = np.dtype(np.uint8)
_BYTES_PER_CALL = 32 << 10
"""About what the bus moves in the time that it takes to queue a copy."""

Assign = Callable[[Any, Any], None]
Conversion = Callable[[Assign, Any, Any], None]
"""(assign, target, source), written so that it runs on NumPy's arrays and on any library's."""


class CommStreamScope:
    """While this is current, the thread's work on `device` goes to a ring's own stream."""

    def __init__(
        self, device: Device, stream: int, homes: dict[ArrayLibrary, int], refusal: Exception | None
    ) -> None:
        self.device, self.stream = device, stream
        self.refusal = refusal
        """What was wrong with the compute stream when the work was queued."""
        self.homes = homes
        """The caller's compute stream in each library."""
        self.kept: list[Any] = []
        """Memory that must not go back to its allocator before the stream is done with it."""

    def __enter__(self) -> None:
        self._outer, _thread.scope = _thread.scope, self

    def __exit__(self, *exception: object) -> None:
        _thread.scope = self._outer


class _Thread(threading.local):
    scope: CommStreamScope | None = None


_thread = _Thread()


class DeviceMemory(Memory):
    """One library's memory on one device, and the stream that was current when this was made."""

    def __init__(self, library: ArrayLibrary) -> None:
        self.library = library
        self.device: Device = library.device
        self.ordinal = library.ordinal
        self.current = library.current_stream()
        """The library's own handle for its stream, which may only hold on this thread."""
        compute = self.device.binding.shared_stream(self.current)
        scope = _thread.scope
        if scope is None or scope.device is not self.device:
            self.scope = None
            self.stream = self.home = compute
        else:
            self.scope, self.stream = scope, scope.stream
            self.home = scope.homes.setdefault(library, compute)

    def now(self) -> "DeviceMemory":
        """The same memory, on the stream that is current now."""
        return DeviceMemory(self.library)

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        array = self._allocate(tuple(shape), np.dtype(dtype), self.home)
        if self.scope is not None:
            # The compute stream may not be done with what was there before.
            self.device.order(self.stream, after=self.home)
            self.scope.kept.append(array)
        return array

    def scratch(self, shape: Shape, dtype: DType) -> DeviceArray:
        """As `empty`, for an array that no other stream will see."""
        if self.library.switches_streams:
            return self._allocate(shape, dtype, self.stream)
        return self.empty(shape, dtype)

    def pinned(self, length: int, dtype: DType) -> np.ndarray:
        """A host array for `fetch` and `put`."""
        return np.ndarray(length, dtype, self.device.pinned.take_array(length * dtype.itemsize))

    def fetch(self, pinned: np.ndarray, source: DeviceArray) -> None:
        """Queue a copy of a dense array to the host."""
        self._transfer(pinned, pinned.ctypes.data, source.address, self.device.binding.to_host)

    def put(self, target: DeviceArray, pinned: np.ndarray) -> None:
        """Queue a copy from the host into a dense array."""
        self._transfer(pinned, target.address, pinned.ctypes.data, self.device.binding.to_device)

    def copy(self, target: DeviceArray, source: DeviceArray | np.ndarray) -> None:
        """`source` may also be on the host."""
        if tuple(target.shape) != tuple(source.shape):
            raise ValueError(f"cannot copy shape {source.shape} into shape {target.shape}")
        if not target.nbytes:
            return
        if isinstance(source, np.ndarray):
            self._upload(target, source)
        elif target.dtype != source.dtype:
            self._upload(target, self.to_host(source))
        elif (offset := self.overlap(target, source)) is None:
            if not self._copy_on_device(target, source, strides.FEW_CALLS):
                self._upload(target, self.to_host(source))
        elif offset or target.strides != source.strides:
            self.copy(apart := self.scratch(source.shape, source.dtype), source)
            self.copy(target, apart)
        self.settle()

    def convert(
        self, conversion: Conversion, target: DeviceArray, source: DeviceArray, on_bits: bool
    ) -> None:
        """Run `conversion` with the library's kernels or, if it has none, on the host."""
        usable = self.library.has_integer_kernels or not on_bits
        if target.size and not (usable and self._launch(conversion, target, source)):
            result, values = np.empty(target.shape, target.dtype), self.to_host(source)
            with standard_arithmetic():
                conversion(_assign_on_host, result, values)
            self._upload(target, result)

    def compute(
        self, function: Callable[[Any], Any], target: DeviceArray, source: DeviceArray
    ) -> bool:
        """Queue `function` of the tensor `source`, and a copy of its result's bytes to `target`.

        False, with nothing written, if the library has made the result on another device.
        """
        library, binding = self.library, self.device.binding
        with self._library_in_turn() as stream, library.plain_arithmetic():
            result = function(source.tensor)
            if not is_on_device(result) or library_of(result) is not library:
                return False
            made = DeviceArray(self, *library.describe(result)).view(target.dtype)
            assert made.size == target.size
            binding.copy(target.address, made.address, target.nbytes, binding.on_device, stream)
        return True

    def take(self, array: DeviceArray, rows: np.ndarray) -> DeviceArray:
        shape = (len(rows), *array.shape[1:])
        present = np.flatnonzero(rows >= 0)
        if not (len(present) and array.nbytes):
            return self.from_host(np.zeros(shape, dtypes.native(array.dtype)))
        if self.library.has_integer_kernels and array.dtype.isnative:
            result = self.empty(shape, array.dtype)
            indices = map(self.from_host, (np.maximum(rows, 0), np.flatnonzero(rows < 0)))
            if self._launch(_take, *strides.as_words(result, array), *indices):
                return result
        if array.nbytes < len(present) * _BYTES_PER_CALL:
            return self.from_host(super().take(self.to_host(array), rows))
        result = self.from_host(np.zeros(shape, dtypes.native(array.dtype)))
        for place in present:
            self.copy(result[place], array[rows[place]])
        return result

    def overlap(self, first: DeviceArray, second: DeviceArray) -> int | None:
        (low, high), (other_low, other_high) = first.span(), second.span()
        apart = max(low, other_low) >= min(high, other_high)
        return None if apart else second.address - first.address

    def bounds(self, array: DeviceArray) -> tuple[int, int]:
        return array.span()

    def from_host(self, array: np.ndarray) -> DeviceArray:
        array = np.asarray(array)
        self.copy(result := self.empty(array.shape, array.dtype), array)
        return result

    def to_host(self, array: Any) -> np.ndarray:
        if not isinstance(array, DeviceArray):
            if not hasattr(array, "__dlpack__") or isinstance(array, np.ndarray | np.generic):
                return np.asarray(array)
            if library_of(array) is not self.library:
                operand = adopt(array)
                return operand.memory.to_host(operand.data)
            array = DeviceArray(self, *self.library.describe(array))
        if not array.is_dense:
            low, high = array.span()
            dense = self.scratch(array.shape, array.dtype)
            if not self._copy_on_device(dense, array, (high - low) // _BYTES_PER_CALL):
                whole = self.to_host(array.at(low - array.address, (high - low,), _BYTE, None))
                offset = array.address - low
                return np.ndarray(array.shape, array.dtype, whole, offset, array.strides).copy()
            array = dense
        result = np.empty(array.shape, array.dtype)
        for there, here in _pieces(array, result):
            self.fetch(pinned := self.pinned(len(here), _BYTE), there)
            self.synchronize()
            here[:] = pinned
        return result

    def view(self, buffer: Any, shape: Shape, dtype: DType, offset: int, strides: Shape) -> Any:
        array = buffer.at(offset, tuple(shape), np.dtype(dtype), tuple(strides))
        tensor = self.library.tensor(array) if array.size else None
        return array if tensor is None else tensor

    def synchronize(self) -> None:
        self.device.wait(self.device.record(self.stream))

    def settle(self) -> None:
        """Make what has been queued safe for the library to use."""
        if self.library.foreign:
            self.synchronize()

    def _allocate(self, shape: Shape, dtype: DType, stream: int) -> DeviceArray:
        library, nbytes = self.library, prod(shape) * dtype.itemsize
        if not library.dtypes:
            block = self.device.blocks.take(nbytes)
            return DeviceArray(self, block.address, shape, dtype, None, block)
        known = library.holds(dtype)
        with self.device, library.using(stream):
            tensor, address = library.empty(*((shape, dtype) if known else ((nbytes,), _BYTE)))
        array = DeviceArray(self, address, shape, dtype, None, tensor)
        array.tensor = tensor if known else None
        return array

    def _transfer(self, pinned: np.ndarray, target: int, source: int, direction: int) -> None:
        if pinned.nbytes:
            with self.device:
                self.device.binding.copy(target, source, pinned.nbytes, direction, self.stream)
                self.device.pinned.keep(pinned, self.device.record(self.stream))

    def _upload(self, target: DeviceArray, values: np.ndarray) -> None:
        target, values = strides.in_memory_order(target, values)
        dense = target if target.is_dense else self.scratch(target.shape, target.dtype)
        for there, here in _pieces(dense, np.asarray(values, target.dtype, order="C")):
            pinned = self.pinned(len(here), _BYTE)
            pinned[:] = here
            self.put(there, pinned)
        if dense is not target:
            # Not by rewriting the whole span: other streams may be writing in the gaps.
            self._copy_on_device(target, dense, target.size)

    def _copy_on_device(self, target: DeviceArray, source: DeviceArray, most_calls: int) -> bool:
        device, binding = self.device, self.device.binding
        if target.is_dense and source.is_dense:
            with device:
                binding.copy(
                    target.address, source.address, target.nbytes, binding.on_device, self.stream
                )
            return True
        if self.library.computes and self._launch(cast, *strides.as_words(target, source)):
            return True
        with device:
            return strides.copy_in_runs(binding, target, source, self.stream, most_calls)

    def _launch(self, function: Callable[..., None], *arrays: DeviceArray) -> bool:
        """Queue the library's kernels. False, with nothing done, if it cannot take the arrays."""
        if not self.library.computes:
            return False
        with self._library_in_turn():
            tensors = [
                self.library.tensor(each) if each.tensor is None else each.tensor for each in arrays
            ]
            if any(tensor is None for tensor in tensors):
                return False
            function(self.library.assign, *tensors)
        return True

    @contextmanager
    def _library_in_turn(self) -> Iterator[int]:
        """Gives the stream on which the library's kernels now run."""
        theirs = self.stream if self.library.switches_streams else self.library.stream()
        self.device.order(theirs, after=self.stream)
        with self.device, self.library.using(theirs):
            yield theirs
        self.device.order(self.stream, after=theirs)


class Joined:
    """Work on one memory's stream that reads or writes arrays of others, perhaps on theirs."""

    def __init__(self, memory: Any, others: Iterable[Any]) -> None:
        self._memory = memory
        self._others = {each.library: each for each in others if _differs(each, memory)}.values()

    def __enter__(self) -> None:
        for other in self._others:
            other.device.order(self._memory.stream, after=other.stream)

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None and isinstance(self._memory, DeviceMemory):
            self._memory.settle()
            for other in self._others:
                other.device.order(other.stream, after=self._memory.stream)
                other.settle()


def _differs(memory: Memory, other: Any) -> bool:
    return isinstance(memory, DeviceMemory) and memory.library is not other.library


def cast(assign: Assign, target: Any, source: Any) -> None:
    assign(target, source)


def _take(assign: Assign, target: Any, table: Any, rows: Any, missing: Any) -> None:
    assign(target, table[rows])
    target[missing] = 0


def _assign_on_host(target: np.ndarray, source: np.ndarray) -> None:
    np.copyto(target, source, casting="unsafe")


def _pieces(array: DeviceArray, host: np.ndarray) -> Iterator[tuple[DeviceArray, np.ndarray]]:
    there, here = array.view(_BYTE), as_bytes(host)
    for start in range(0, len(here), PINNED_BYTES):
        yield there[start : start + PINNED_BYTES], here[start : start + PINNED_BYTES]
