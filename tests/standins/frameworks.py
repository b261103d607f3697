"""CuPy, and PyTorch's CUDA side, on the stand-in GPU.

Their allocators reuse memory at once within a stream, as the real ones do. A kernel waits for the
current stream and for nothing else, and then runs in NumPy or in the real PyTorch.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections import defaultdict
from functools import partial
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import mpicoll
from mpicoll.kernels.device import dlpack
from mpicoll.kernels.device.array import dense_strides
from mpicoll.kernels.device.cuda import Nccl
from mpicoll.kernels.device.runtime import device_of
from tests import standins


class _Current(threading.local):
    ordinal = 0
    stream = 0


current = _Current()
_free = defaultdict(list)


def _device():
    return device_of(Nccl.load(), current.ordinal)


def _drain():
    _device().wait(_device().record(current.stream))


def _bytes_at(address, nbytes):
    real = standins.controls("cuda").backing(address)
    return np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(real))


def _allocate(nbytes):
    """The device address, and its bytes."""
    spare = _free[current.ordinal, current.stream, nbytes := max(nbytes, 1)]
    with _device():
        address = spare.pop() if spare else Nccl.load().allocate(nbytes)
    weakref.finalize(memory := _bytes_at(address, nbytes), spare.append, address)
    return address, memory


class Stream:
    def __init__(self, handle=None, ordinal=None):
        self.ptr = self.cuda_stream = _device().new_stream() if handle is None else handle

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

    def __exit__(self, *exception):
        current.ordinal = self._before


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        shape = shape if isinstance(shape, tuple) else (shape,)
        if memptr is None:
            address, memory = _allocate(prod(shape) * np.dtype(dtype).itemsize)
            offset, ordinal = 0, current.ordinal
        else:
            (address, nbytes, self._owner, ordinal), offset = memptr
            memory = _bytes_at(address, nbytes)
        self._values = np.ndarray(shape, dtype, memory, offset, strides)
        self.shape, self.dtype, self.strides = shape, self._values.dtype, self._values.strides
        self.data, self.device = SimpleNamespace(ptr=address + offset), _Device(ordinal)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, **options):
        raise AssertionError("mpicoll knows CuPy, and has a quicker way")


def _computed(array):
    if not isinstance(array, ndarray):
        return array
    _drain()
    return array._values


def _kernel(name):
    def kernel(*arguments):
        with np.errstate(all="ignore"):
            return getattr(np.ndarray, name)(*map(_computed, arguments))

    return kernel


for _name in ("and", "xor", "rshift", "truediv", "ne", "getitem", "setitem"):
    setattr(ndarray, f"__{_name}__", _kernel(f"__{_name}__"))
ndarray.__array_ufunc__ = None
ndarray.__rxor__ = _kernel("__rxor__")


def _copyto(target, source, casting):
    with np.errstate(all="ignore"):
        np.copyto(_computed(target), _computed(source), casting)


cupy = ModuleType("cupy")
cupy.ndarray = cupy.empty = ndarray
cupy.copyto = _copyto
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
    return cupy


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
            if name in ("copy_", "div", "ne") or (name.startswith("__") and name != "__get__"):
                _drain()
            return super().__torch_function__(function, types, arguments, options)

    def placed(tensor, ordinal, address):
        shifts[tensor.untyped_storage().data_ptr()] = ordinal, address
        return tensor.as_subclass(Tensor)

    def empty(*shape, dtype=None, device=None, **options):
        if device is None or (device := torch.device(device)).type != "cuda":
            return host_empty(*shape, dtype=dtype, device=device, **options)
        current.ordinal = device.index
        model = host_empty(*shape, dtype=dtype, device="meta")
        address, memory = _allocate(max(model.nbytes, model.itemsize))
        flat = torch.from_numpy(memory).view(model.dtype)[: model.numel()]
        return placed(flat.view(model.shape), device.index, address)

    def from_dlpack(producer):
        kind, ordinal = producer.__dlpack_device__()
        if kind != 2:
            return host_from_dlpack(producer)
        layout = dlpack.read(producer, current.stream or 1)
        strides = layout.strides or dense_strides(layout.shape, layout.dtype.itemsize)
        address = standins.controls("cuda").backing(layout.address)
        mirror = layout._replace(address=address, strides=strides)
        return placed(host_from_dlpack(dlpack.Loan(mirror, (1, 0))), ordinal, layout.address)

    patch.setattr(torch, "empty", empty)
    patch.setattr(torch, "from_dlpack", from_dlpack)
    patch.setattr(torch.cuda, "current_stream", lambda ordinal: Stream(current.stream))
    patch.setattr(torch.cuda, "default_stream", lambda ordinal: Stream(0))
    patch.setattr(torch.cuda, "ExternalStream", Stream)
    patch.setattr(torch.cuda, "stream", lambda stream: stream)
    return torch


def install(name, patch):
    return {"cupy": install_cupy, "torch": install_torch}[name](patch)


def pretend_gpu_host():
    """Make this process one on a host with GPUs, CuPy and PyTorch's build for CUDA."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ["STANDIN_DEVICES"] = str(len(visible.split(",")))
    patch = pytest.MonkeyPatch()
    install_cupy(patch)
    torch = install_torch(patch)
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    patch.setattr(torch.cuda, "set_device", partial(setattr, current, "ordinal"))
    patch.setattr(torch.cuda, "synchronize", _drain)
    # PyTorch's NCCL backend is compiled in, so a ring of mpicoll's own takes its place.
    rings, dist = [], torch.distributed
    patch.setattr(dist, "is_nccl_available", lambda: True)
    patch.setattr(dist, "init_process_group", lambda *_, **__: rings.append(mpicoll.init().dup()))
    patch.setattr(dist, "all_reduce", lambda x: rings[0].allreduce(x, out=x))
