"""What each array library lends on a device: its current stream, its allocator and its kernels."""

import importlib
import sys
from collections.abc import Callable, Collection, Iterator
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
from .dlpack import Layout
from .runtime import DEFAULT_STREAM

_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "gpu": 2}
_DLPACK_OTHER = 12


class Library:
    """An array library on one device. This base is mpicoll's own arrays, which have no kernels."""

    name = "mpicoll"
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

    def stream(self) -> int:
        """The calling thread's compute stream."""
        return DEFAULT_STREAM

    def using(self, stream: int) -> AbstractContextManager[Any]:
        """Have the library work on this device and, if it switches streams, on `stream`."""
        return nullcontext()

    def describe(self, tensor: Any) -> Layout:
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

    def wrap(self, array: DeviceArray) -> Any:
        """A new result in the caller's type, or as it is if the library lacks its dtype."""
        tensor = self.tensor(array) if array.tensor is None else array.tensor
        return array if tensor is None else tensor


class Foreign(Library):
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


class _WithDLPack(Library):
    """PyTorch and Paddle, whose rules on what may be sent are the same as on the host."""

    def __init__(self, kind: str, ordinal: int, framework: Any, device_type: str) -> None:
        super().__init__(kind, ordinal)
        self.framework, self.module, self.dtypes = framework, framework.module, framework.theirs
        self._dlpack_device = (_DLPACK_TYPES.get(device_type, _DLPACK_OTHER), ordinal)

    def tensor(self, array: DeviceArray) -> Any:
        possible = self.computes and array.dtype in self.dtypes and dlpack.can_export(array)
        if not possible or min(array.strides, default=0) < 0:
            return None
        return self.module.from_dlpack(dlpack.Loan(array, self._dlpack_device))

    def _layout(self, tensor: Any, strides: Any, writeable: bool = True) -> Layout:
        if (dtype := self.framework.ours.get(tensor.dtype)) is None:
            raise TypeError(
                f"NumPy has no dtype for {tensor.dtype}; view the tensor as integers of its size"
            )
        if strides is not None:
            strides = tuple(stride * dtype.itemsize for stride in strides)
        return Layout(tensor.data_ptr(), tuple(tensor.shape), dtype, strides, tensor, writeable)


class Torch(_WithDLPack):
    name = "torch"
    computes = has_integer_kernels = switches_streams = True

    def __init__(self, kind: str, ordinal: int, framework: Any, device_type: str) -> None:
        super().__init__(kind, ordinal, framework, device_type)
        self._device = self.module.device(device_type, ordinal)
        self._runtime = getattr(self.module, device_type)
        self._handle = f"{device_type}_stream"

    def stream(self) -> int:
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

    def describe(self, tensor: Any) -> Layout:
        tensor = self.framework.check(tensor)
        if tensor.is_conj() or tensor.is_neg():  # Its memory does not hold its values.
            tensor = tensor.resolve_conj().resolve_neg()
            return self._layout(tensor, tensor.stride(), writeable=False)
        return self._layout(tensor, None if tensor.is_contiguous() else tensor.stride())

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        tensor = self.module.empty(shape, dtype=self.framework.theirs[dtype], device=self._device)
        return tensor, tensor.data_ptr()

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)


class Paddle(_WithDLPack):
    name = "paddle"

    def __init__(self, kind: str, ordinal: int, framework: Any, device_type: str) -> None:
        super().__init__(kind, ordinal, framework, device_type)
        self._place = "cpu" if device_type == "cpu" else f"{device_type}:{ordinal}"
        self._handle = {"gpu": "cuda_stream", "xpu": "xpu_stream"}.get(device_type, "raw_stream")
        self.computes = device_type in _DLPACK_TYPES  # Elsewhere it takes no DLPack.

    def stream(self) -> int:
        current = self.module.device.current_stream(self._place)
        return int(getattr(current.stream_base, self._handle))

    def describe(self, tensor: Any) -> Layout:
        # In-place operators give a tensor other memory, so the owner is a second handle on it.
        return self._layout(self.framework.check(tensor).detach(), tensor.strides)

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        tensor = self.module.empty(shape, self.framework.theirs[dtype], device=self._place)
        return tensor, tensor.data_ptr()

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source.astype(target.dtype)


class CuPy(Library):
    name = "cupy"
    computes = has_integer_kernels = switches_streams = True

    def __init__(self, kind: str, ordinal: int) -> None:
        super().__init__(kind, ordinal)
        self.module = sys.modules[self.name]
        self._cuda = self.module.cuda
        self._recent = hasattr(self._cuda.Stream, "from_external")  # From CuPy 14.
        self.dtypes = {each for each in dtypes.REDUCIBLE if self._recent or each.kind != "V"}

    def stream(self) -> int:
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

    def describe(self, tensor: Any) -> Layout:
        return Layout(tensor.data.ptr, tensor.shape, tensor.dtype, tensor.strides, tensor)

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


own = cache(Library)
foreign = cache(Foreign)
_cupy = cache(CuPy)


def library_of(value: Any) -> Library | None:
    """The library of a tensor that is not in host memory, if it is one that mpicoll knows."""
    if (framework := framework_of(value)) is None:
        cupy = sys.modules.get("cupy")
        if cupy is not None and isinstance(value, cupy.ndarray):
            return _cupy("rocm" if cupy.cuda.runtime.is_hip else "cuda", value.device.id)
    elif framework.name in ("torch", "paddle"):
        return _with_dlpack(framework, value.device)
    return None


@cache
def _with_dlpack(framework: Framework, device: Any) -> Library:
    device_type, _, number = str(device).partition(":")
    if framework.name == "paddle":
        kind = "rocm" if framework.module.is_compiled_with_rocm() else device_type
        return Paddle(kind, int(number or 0), framework, device_type.replace("cuda", "gpu"))
    kind = {"xpu": "intel-xpu"}.get(device_type, device_type)  # PyTorch's XPU is not Kunlunxin's,
    if kind == "cuda" and "torch_xmlir" in sys.modules:  # whose own PyTorch calls it CUDA.
        kind = "xpu"
    elif kind == "cuda" and framework.module.version.hip:
        kind = "rocm"
    if not hasattr(framework.module, device_type):
        raise TypeError(f"mpicoll has no backend for tensors on {device}; move them to the host")
    return Torch(kind, int(number or 0), framework, device_type)


def named(name: str, kind: str, ordinal: int) -> Library:
    """Library `name`, imported, on a device."""

    def in_cupy(cupy: Any) -> Any:
        with cupy.cuda.Device(ordinal):
            return cupy.empty(1, np.uint8)

    makers: dict[str, Callable[[Any], Any]] = {
        "cupy": in_cupy,
        "torch": lambda torch: torch.empty(1, device=f"{kind.replace('xpu', 'cuda')}:{ordinal}"),
        "paddle": lambda paddle: paddle.empty(
            [1], device=f"{kind.replace('cuda', 'gpu')}:{ordinal}"
        ),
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
