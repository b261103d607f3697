"""CuPy, PyTorch and Paddle on a device, and telling which of them a tensor belongs to."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from ... import dtypes
from ...arrays.frameworks import Framework, framework_of
from ...collectives import Shape
from ...dtypes import DType
from ...errors import UnavailableError
from . import dlpack
from .array import DeviceArray
from .binding import DEFAULT_STREAM
from .dlpack import ArrayDescription
from .libraries import ArrayLibrary

_WIDE = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))
"""Those that some frameworks keep in half the bytes, on devices that lack them."""
_GPUS = ("cuda", "rocm")


class _FrameworkLibrary(ArrayLibrary):
    """PyTorch and Paddle, whose rules on what may be sent are the same as on the host."""

    def __init__(self, kind: str, ordinal: int, framework: Any) -> None:
        super().__init__(kind, ordinal)
        self.framework, self.module, self.dtypes = framework, framework.module, framework.theirs
        self._full_width: dict[DType, bool] = {}
        self._dlpack_type: int | None = None
        """As which device it takes arrays by DLPack, if it does."""

    def holds(self, dtype: DType) -> bool:
        if dtype not in self.dtypes or dtype not in _WIDE or self.kind in _GPUS:
            return dtype in self.dtypes
        if dtype not in self._full_width:
            self._full_width[dtype] = self._keeps_bytes(np.arange(1, 5).astype(dtype))
        return self._full_width[dtype]

    def tensor(self, array: DeviceArray) -> Any:
        possible = self.computes and self.holds(array.dtype) and dlpack.can_export(array)
        return self._tensor(array) if possible and min(array.strides, default=0) >= 0 else None

    def _tensor(self, array: DeviceArray) -> Any:
        if self._dlpack_type is None:
            return None
        device = self._dlpack_type, self.ordinal
        return self.module.from_dlpack(dlpack.DLPackExport(array, device))

    def _dtype(self, dtype: DType) -> Any:
        return self.framework.theirs[dtype]

    def _upload(self, values: np.ndarray) -> Any:
        raise NotImplementedError

    def _keeps_bytes(self, values: np.ndarray) -> bool:
        device, stream = self.device, self.stream()
        found = device.pinned.take_array(values.nbytes // 2)  # There may be no more to read.
        with device:
            try:
                tensor = self._upload(values)
            except (RuntimeError, TypeError, ValueError):
                return False
            copy = found.ctypes.data, tensor.data_ptr(), found.nbytes, device.binding.to_host
            device.binding.copy(*copy, stream)
        device.wait(device.record(stream))
        return values.tobytes().startswith(found.tobytes())

    def _described(self, tensor: Any, strides: Any, writeable: bool = True) -> ArrayDescription:
        if (dtype := self.framework.ours.get(tensor.dtype)) is None:
            raise TypeError(
                f"NumPy has no dtype for {tensor.dtype}; view the tensor as integers of its size"
            )
        if not self.holds(dtype):
            raise TypeError(
                f"{self.name} does not keep {dtype} in {dtype.itemsize} bytes on {self.kind}; "
                "convert the tensor to a narrower dtype, or move it to the host"
            )
        if strides is not None:
            strides = tuple(stride * dtype.itemsize for stride in strides)
        shape = tuple(tensor.shape)
        return ArrayDescription(tensor.data_ptr(), shape, dtype, strides, tensor, writeable)


class TorchLibrary(_FrameworkLibrary):
    name = "torch"
    computes = has_integer_kernels = switches_streams = True

    def __init__(self, kind: str, ordinal: int, framework: Any, device_type: str) -> None:
        super().__init__(kind, ordinal, framework)
        self._device = self.module.device(device_type, ordinal)
        self._runtime = getattr(self.module, device_type)
        self._handle = f"{device_type}_stream"
        if device_type == "cuda":  # Out-of-tree devices may lack from_dlpack.
            self._dlpack_type = dlpack.ROCM if kind == "rocm" else dlpack.CUDA

    def current_stream(self) -> int:
        return int(getattr(self._runtime.current_stream(self.ordinal), self._handle))

    def using(self, stream: int) -> AbstractContextManager[Any]:
        runtime, context = self._runtime, nullcontext()
        if stream == self.stream():
            return context
        if stream == getattr(default := runtime.default_stream(self.ordinal), self._handle):
            context = runtime.stream(default)
        else:
            context = runtime.stream(runtime.ExternalStream(stream, self.ordinal))
        return context

    def describe(self, tensor: Any) -> ArrayDescription:
        tensor = self.framework.check(tensor)
        if tensor.is_conj() or tensor.is_neg():  # Its memory does not hold its values.
            tensor = tensor.resolve_conj().resolve_neg()
            return self._described(tensor, tensor.stride(), writeable=False)
        return self._described(tensor, None if tensor.is_contiguous() else tensor.stride())

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        tensor = self.module.empty(shape, dtype=self.framework.theirs[dtype], device=self._device)
        return tensor, tensor.data_ptr()

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def converted(self, tensor: Any, dtype: DType) -> Any:
        return tensor.to(self._dtype(dtype))

    def _tensor(self, array: DeviceArray) -> Any:
        if self._dlpack_type is not None or not isinstance(array.owner, self.module.Tensor):
            return super()._tensor(array)
        storage, size = array.owner.untyped_storage(), array.itemsize
        offset = (array.address - storage.data_ptr()) // size if array.size else 0
        strides = [stride // size for stride in array.strides]
        return self.empty((0,), array.dtype)[0].set_(storage, offset, array.shape, strides)

    def _upload(self, values: np.ndarray) -> Any:
        return self.module.from_numpy(values).to(self._device)


class PaddleLibrary(_FrameworkLibrary):
    name = "paddle"

    def __init__(self, kind: str, ordinal: int, framework: Any, device_type: str) -> None:
        super().__init__(kind, ordinal, framework)
        self._place = f"{device_type}:{ordinal}"
        self._handle = {"gpu": "cuda_stream", "xpu": "xpu_stream"}.get(device_type, "raw_stream")
        if device_type == "gpu":  # Elsewhere it takes no DLPack. An AMD GPU is CUDA to it.
            self.computes, self._dlpack_type = True, dlpack.CUDA

    def current_stream(self) -> int:
        current = self.module.device.current_stream(self._place)
        handle = int(getattr(current.stream_base, self._handle))
        if self.kind == "mlu" and handle:
            # Cambricon's plug-in points to two handles of its kernel libraries, and the queue.
            return int((ctypes.c_size_t * 3).from_address(handle)[2])
        return handle

    def describe(self, tensor: Any) -> ArrayDescription:
        # In-place operators give a tensor other memory, so the owner is a second handle on it.
        return self._described(self.framework.check(tensor).detach(), tensor.strides)

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        tensor = self.module.empty(shape, self.framework.theirs[dtype], device=self._place)
        return tensor, tensor.data_ptr()

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source.astype(target.dtype)

    def replaced(self, rows: Any, mask: Any, number: int) -> Any:
        if rows.dtype != self.module.int16:  # For which it has no `where`.
            return super().replaced(rows, mask, number)
        return super().replaced(rows.astype("int32"), mask, number).astype("int16")

    def operand(self, tensor: Any, number: int) -> Any:
        return self.module.full_like(tensor[:1, :1], number)

    def plain_arithmetic(self) -> AbstractContextManager[Any]:
        return self.module.amp.auto_cast(enable=False)

    def _upload(self, values: np.ndarray) -> Any:
        return self.module.to_tensor(values, place=self._place)


class CuPyLibrary(ArrayLibrary):
    name = "cupy"
    computes = has_integer_kernels = switches_streams = True

    def __init__(self, kind: str, ordinal: int) -> None:
        super().__init__(kind, ordinal)
        self.module = sys.modules[self.name]
        self._cuda = self.module.cuda
        self._recent = hasattr(self._cuda.Stream, "from_external")  # From CuPy 14.
        self.dtypes = {each for each in dtypes.REDUCIBLE if self._recent or each.kind != "V"}

    def current_stream(self) -> int:
        return int(self._cuda.get_current_stream(self.ordinal).ptr)

    @contextmanager
    def using(self, stream: int) -> Iterator[None]:
        cuda = self._cuda
        with cuda.Device(self.ordinal):
            if stream == self.stream():
                chosen = nullcontext()
            elif stream == DEFAULT_STREAM:
                chosen = cuda.Stream.null
            elif self._recent:
                chosen = cuda.Stream.from_external(_StreamHandle(stream))
            else:
                chosen = cuda.ExternalStream(stream, self.ordinal)
            with chosen:
                yield

    def describe(self, tensor: Any) -> ArrayDescription:
        return ArrayDescription(tensor.data.ptr, tensor.shape, tensor.dtype, tensor.strides, tensor)

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        tensor = self.module.empty(shape, dtype)
        return tensor, tensor.data.ptr

    def tensor(self, array: DeviceArray) -> Any:
        if array.dtype not in self.dtypes or not dlpack.can_export(array):
            return None
        low, high = array.span()
        memory = self._cuda.UnownedMemory(low, high - low, array, self.ordinal)
        pointer = self._cuda.MemoryPointer(memory, array.address - low)
        return self.module.ndarray(array.shape, array.dtype, pointer, array.strides)

    def assign(self, target: Any, source: Any) -> None:
        self.module.copyto(target, source, casting="unsafe")


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


_cupy = cache(CuPyLibrary)


def library_of(value: Any) -> ArrayLibrary | None:
    """The library of a tensor that is not in host memory, if it is one that mpicoll knows."""
    if (framework := framework_of(value)) is None:
        cupy = sys.modules.get("cupy")
        if cupy is not None and isinstance(value, cupy.ndarray):
            return _cupy("rocm" if cupy.cuda.runtime.is_hip else "cuda", value.device.id)
    elif framework.name == "torch":
        return _torch(framework, value.device)
    elif framework.name == "paddle":
        return _paddle(framework, *_device_of(value.place))
    return None


def _device_of(place: Any) -> tuple[str, int]:
    """The type and ordinal of a Paddle place. A tensor's `device` raises on custom ones."""
    if place.is_custom_place():
        return place.custom_device_type(), place.custom_device_id()
    if place.is_gpu_place():
        return "gpu", place.gpu_device_id()
    if place.is_xpu_place():
        return "xpu", place.xpu_device_id()
    raise TypeError(f"mpicoll has no backend for tensors on {place}; move them to the host")


@cache
def _paddle(framework: Framework, device_type: str, ordinal: int) -> ArrayLibrary:
    gpu = "rocm" if framework.module.is_compiled_with_rocm() else "cuda"
    kind = gpu if device_type == "gpu" else device_type
    return PaddleLibrary(kind, ordinal, framework, device_type)


@cache
def _torch(framework: Framework, device: Any) -> ArrayLibrary:
    device_type = device.type
    kind = {"xpu": "intel-xpu"}.get(device_type, device_type)  # PyTorch's XPU is not Kunlunxin's,
    if kind == "cuda" and "torch_xmlir" in sys.modules:  # whose own PyTorch calls it CUDA.
        kind = "xpu"
    elif kind == "cuda" and framework.module.version.hip:
        kind = "rocm"
    if not hasattr(framework.module, device_type):
        raise TypeError(f"mpicoll has no backend for tensors on {device}; move them to the host")
    return TorchLibrary(kind, device.index or 0, framework, device_type)


def named(name: str, kind: str, ordinal: int) -> ArrayLibrary:
    """ArrayLibrary `name`, imported, on a device."""

    def in_cupy(cupy: Any) -> Any:
        with cupy.cuda.Device(ordinal):
            return cupy.empty(1, np.uint8)

    in_torch = "cuda" if kind in (*_GPUS, "xpu") else kind
    in_paddle = "gpu" if kind in _GPUS else kind
    makers: dict[str, Callable[[Any], Any]] = {
        "cupy": in_cupy,
        "torch": lambda torch: torch.empty(1, device=f"{in_torch}:{ordinal}"),
        "paddle": lambda paddle: paddle.empty([1], device=f"{in_paddle}:{ordinal}"),
    }
    if (name := name.strip().lower()) not in makers:
        raise ValueError(f"unknown array library {name!r}; expected one of {', '.join(makers)}")
    try:
        library = library_of(makers[name](importlib.import_module(name)))
    except Exception as error:
        raise UnavailableError(f"{name} cannot make arrays on {kind}: {error}") from error
    if library is None or library.kind != kind:
        raise UnavailableError(f"{name} cannot make arrays on {kind}")
    return library
