"""CuPy, and PyTorch's CUDA side, on a stand-in GPU of NVIDIA or AMD.

Their allocators reuse memory at once within a stream, as the real ones do. A kernel waits for the
current stream and for nothing else, and then runs in NumPy or in the real PyTorch. They have the
real ones' ways with floats: CuPy on CUDA flushes float32 subnormals, PyTorch divides by a number
through its reciprocal, and a NaN has all bits set but the sign.
"""

import ctypes
import operator
import os
import re
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import mpicoll
from mpicoll import dtypes
from mpicoll.kernels.device import dlpack
from mpicoll.kernels.device.array import dense_strides
from mpicoll.kernels.device.cuda import Nccl
from mpicoll.kernels.device.mlu import Cncl
from mpicoll.kernels.device.rocm import Rccl
from tests import standins


class _Current(threading.local):
    ordinal = 0
    stream = 0


current = _Current()
gpu = SimpleNamespace(vendor="cuda")
_free = defaultdict(list)


@contextmanager
def _machine():
    """The stand-in's own functions, on the current device."""
    library = standins.controls(gpu.vendor).library
    before = library.standin_select(current.ordinal)
    try:
        yield library
    finally:
        library.standin_select(before)


def _binding():
    return {"cuda": Nccl, "rocm": Rccl, "mlu": Cncl}[gpu.vendor].load()


def drain():
    with _machine() as machine:
        machine.standin_drain(ctypes.c_void_p(current.stream))


def bytes_at(address, nbytes):
    real = standins.controls(gpu.vendor).backing(address)
    return np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(real))


def allocate(nbytes):
    """The device address, and its bytes."""
    thread = threading.get_ident() if current.stream == 2 else None
    spare = _free[gpu.vendor, current.ordinal, current.stream, thread, nbytes := max(nbytes, 1)]
    with _machine():
        address = spare.pop() if spare else _binding().allocate(nbytes)
    weakref.finalize(memory := bytes_at(address, nbytes), spare.append, address)
    return address, memory


def spoil_nans(values):
    if values.dtype in dtypes.FLOATS:
        bits = values.view(f"i{values.itemsize}")
        bits[np.isnan(values)] = np.iinfo(bits.dtype).max
    return values


class Stream:
    def __init__(self, handle=None, ordinal=None):
        if handle is None:
            with _machine():
                handle = _binding().new_stream()
        self.ptr = self.cuda_stream = self.mlu_stream = handle

    @classmethod
    def from_external(cls, stream):
        return cls(stream.__cuda_stream__()[1])

    def __enter__(self):
        self._before, current.stream = current.stream, self.ptr
        return self

    def __exit__(self, *exception):
        current.stream = self._before


class _NullStream:
    def __get__(self, instance, owner):
        return Stream(0)


Stream.null = _NullStream()


class _Device:
    def __init__(self, ordinal):
        self.id = ordinal

    def __enter__(self):
        self._before, current.ordinal = current.ordinal, self.id
        self._select(self.id)

    def __exit__(self, *exception):
        current.ordinal = self._before
        self._select(self._selected)

    def _select(self, ordinal):
        self._selected = (binding := _binding()).current_device()
        if ordinal != self._selected:
            binding.runtime["hipSetDevice" if gpu.vendor == "rocm" else "cudaSetDevice"](ordinal)


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        shape = shape if isinstance(shape, tuple) else (shape,)
        if memptr is None:
            address, memory = allocate(prod(shape) * np.dtype(dtype).itemsize)
            offset, ordinal = 0, current.ordinal
        else:
            (address, nbytes, self._owner, ordinal), offset = memptr
            memory = bytes_at(address, nbytes)
        self._become(np.ndarray(shape, dtype, memory, offset, strides), address + offset, ordinal)

    def _become(self, values, address, ordinal):
        self._values, self.data, self.device = (
            values,
            SimpleNamespace(ptr=address),
            _Device(ordinal),
        )
        self.shape, self.dtype, self.strides = values.shape, values.dtype, values.strides
        return self

    def _viewed(self, values):
        address = self.data.ptr + values.ctypes.data - self._values.ctypes.data
        (view := object.__new__(ndarray))._owner = self
        return view._become(values, address, self.device.id)

    def __getitem__(self, key):
        if isinstance(key, ndarray):
            return kernel(operator.getitem)(self, key)
        return self._viewed(self._values[key])

    def __setitem__(self, key, value):
        _computed(self)[_computed(key)] = _computed(value)

    def view(self, dtype):
        return self._viewed(self._values.view(dtype))

    def astype(self, dtype):
        flushes = np.dtype(np.float64) in (self.dtype, dtype)
        return kernel(lambda values: values.astype(dtype), flushes)(self)

    def __dlpack_device__(self):
        return dlpack.ROCM if gpu.vendor == "rocm" else dlpack.CUDA, self.device.id

    def __dlpack__(self, **options):
        raise AssertionError("mpicoll knows CuPy, and has a quicker way")


def _computed(array):
    if isinstance(array, list):
        return [_computed(each) for each in array]
    if not isinstance(array, ndarray):
        return array
    drain()
    return array._values


def _flushed(values):
    if gpu.vendor == "cuda" and getattr(values, "dtype", None) == np.float32:
        return np.where(abs(values) < np.finfo(np.float32).tiny, values * 0, values)
    return values


def kernel(function, is_arithmetic=False):
    def launch(*arguments):
        with np.errstate(all="ignore"):
            operands = map(_computed, arguments)
            if is_arithmetic:
                values = spoil_nans(_flushed(function(*map(_flushed, operands))))
            else:
                values = function(*operands)
        (result := ndarray(values.shape, values.dtype))._values[...] = values
        return result

    return launch


for _name in ("and", "or", "xor", "rshift", "invert", "eq", "ne", "lt", "neg", "abs"):
    setattr(ndarray, f"__{_name}__", kernel(getattr(np.ndarray, f"__{_name}__")))
for _name in ("add", "sub", "rsub", "mul", "truediv"):
    setattr(ndarray, f"__{_name}__", kernel(getattr(np.ndarray, f"__{_name}__"), True))


def _copyto(target, source, casting):
    with np.errstate(all="ignore"):
        np.copyto(_computed(target), _computed(source), casting)


cupy = ModuleType("cupy")
cupy.ndarray = cupy.empty = ndarray
cupy.copyto = _copyto
for _name in ("where", "maximum", "minimum", "full_like", "stack", "round"):
    setattr(cupy, _name, kernel(getattr(np, _name)))
cupy.cuda = SimpleNamespace(
    Stream=Stream,
    Device=_Device,
    get_current_stream=lambda ordinal: Stream(current.stream),
    UnownedMemory=lambda *arguments: arguments,
    MemoryPointer=lambda *arguments: arguments,
    runtime=SimpleNamespace(is_hip=False),
)


def install_cupy(patch):
    patch.setitem(sys.modules, "cupy", cupy)
    patch.setattr(cupy.cuda.runtime, "is_hip", gpu.vendor == "rocm")
    return cupy


_TORCH_KERNELS = re.compile(r"copy_|to|add|sub|mul|div|eq|ne|where|m..imum|stack|__(?!get__).*")


def install_torch(patch):
    torch = pytest.importorskip("torch")
    host_empty, host_from_dlpack = torch.empty, torch.from_dlpack
    shifts = {}
    """From the start of a storage on the host to its device's ordinal and address."""

    class Tensor(torch.Tensor):
        is_cpu = False

        @property
        def device(self):
            return torch.device("cuda", shifts[self.untyped_storage().data_ptr()][0])

        def data_ptr(self):
            start = self.untyped_storage().data_ptr()
            return super().data_ptr() - start + shifts[start][1] if self.numel() else 0

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            name = function.__name__
            if _TORCH_KERNELS.fullmatch(name):
                drain()
            if name == "div" and not isinstance(arguments[1], torch.Tensor):
                function, arguments = torch.mul, (arguments[0], 1 / arguments[1])
            result = super().__torch_function__(function, types, arguments, options)
            return (
                moved(result, name in ("add", "sub", "mul", "div")) if name != "__get__" else result
            )

    def moved(result, is_arithmetic):
        """The result of a kernel, in the device's memory."""
        with torch._C.DisableTorchFunctionSubclass():
            if not isinstance(result, Tensor) or result.untyped_storage().data_ptr() in shifts:
                return result
            drain()
            if is_arithmetic and result.dtype in (torch.float32, torch.float64):
                spoil_nans(result.numpy())
            made = empty(result.shape, dtype=result.dtype, device=f"cuda:{current.ordinal}")
            return made.copy_(result)

    def placed(tensor, ordinal, address):
        shifts[tensor.untyped_storage().data_ptr()] = ordinal, address
        return tensor.as_subclass(Tensor)

    def empty(*shape, dtype=None, device=None, **options):
        if device is None or (device := torch.device(device)).type != "cuda":
            return host_empty(*shape, dtype=dtype, device=device, **options)
        current.ordinal = device.index
        model = host_empty(*shape, dtype=dtype, device="meta")
        address, memory = allocate(max(model.nbytes, model.itemsize))
        flat = torch.from_numpy(memory).view(model.dtype)[: model.numel()]
        return placed(flat.view(model.shape), device.index, address)

    def from_dlpack(producer):
        kind, ordinal = producer.__dlpack_device__()
        if kind == 1:
            return host_from_dlpack(producer)
        assert kind == (dlpack.ROCM if gpu.vendor == "rocm" else dlpack.CUDA)
        layout = dlpack.read(producer, current.stream or 1)
        strides = layout.strides or dense_strides(layout.shape, layout.dtype.itemsize)
        address = standins.controls(gpu.vendor).backing(layout.address)
        mirror = layout._replace(address=address, strides=strides)
        return placed(
            host_from_dlpack(dlpack.DLPackExport(mirror, (1, 0))), ordinal, layout.address
        )

    patch.setattr(torch.version, "hip", "6.3" if gpu.vendor == "rocm" else None)
    patch.setattr(torch, "empty", empty)
    patch.setattr(torch, "from_dlpack", from_dlpack)
    patch.setattr(torch.cuda, "current_stream", lambda ordinal: Stream(current.stream))
    patch.setattr(torch.cuda, "default_stream", lambda ordinal: Stream(0))
    patch.setattr(torch.cuda, "ExternalStream", Stream)
    patch.setattr(torch.cuda, "stream", lambda stream: stream)
    return torch


def install(name, patch, vendor="cuda"):
    patch.setattr(gpu, "vendor", vendor)
    return {"cupy": install_cupy, "torch": install_torch}[name](patch)


def pretend_gpu_host(vendor="cuda"):
    """Make this process one on a host with GPUs, CuPy and PyTorch's build for them."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["STANDIN_DEVICES"] = str(len(visible.split(",")))
    patch = pytest.MonkeyPatch()
    install("cupy", patch, vendor)
    torch = install("torch", patch, vendor)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    patch.setattr(torch.cuda, "set_device", partial(setattr, current, "ordinal"))
    patch.setattr(torch.cuda, "synchronize", drain)
    # PyTorch's NCCL backend is compiled in, so a ring of mpicoll's own takes its place.
    rings, dist = [], torch.distributed

    def new_ring():
        return mpicoll.init().dup(device_order="vendor")

    patch.setattr(dist, "is_nccl_available", lambda: True)
    patch.setattr(dist, "init_process_group", lambda *_, **__: rings.append(new_ring()))
    patch.setattr(dist, "all_reduce", lambda x: rings[0].allreduce(x, out=x))
