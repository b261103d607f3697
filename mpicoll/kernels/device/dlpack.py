"""Reading and making DLPack capsules."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...collectives import Shape
from ...dtypes import DType

CUDA, ROCM = 2, 10
_READ_ONLY, _IS_COPY = 1, 2
_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
_TYPES: dict[DType, tuple[int, int]] = {
    **{each: (_CODES.get(each.kind, 4), 8 * each.itemsize) for each in dtypes.REDUCIBLE},
    **{np.dtype(f"float8_{name}"): (code, 8) for code, name in enumerate(_FLOAT8.split(), 7)},
}
_DTYPES = {code: dtype for dtype, code in _TYPES.items()}

_contents = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("ordinal", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


class ArrayDescription(NamedTuple):
    """What a producer says of its array, in the order that DeviceArray takes it."""

    address: int
    shape: Shape
    dtype: DType
    strides: Shape | None
    owner: Any
    writeable: bool = True


def read(producer: Any, stream: int | None) -> ArrayDescription:
    """The array of `producer`, which makes `stream` wait for it."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)
    # Left unconsumed, the capsule owns the memory and calls the producer's deleter by itself.
    address, flags = _contents(capsule, name := _name(capsule)), 0
    if name == b"dltensor":
        tensor = _Tensor.from_address(address)
    else:
        versioned = _Versioned.from_address(address)
        if versioned.major != 1:
            raise TypeError(f"the array comes by DLPack {versioned.major}, and mpicoll knows 1")
        tensor, flags = versioned.tensor, versioned.flags
    if tensor.lanes != 1 or (dtype := _DTYPES.get((tensor.code, tensor.bits))) is None:
        raise TypeError(f"NumPy has no dtype for DLPack's type {tensor.code} of {tensor.bits} bits")
    shape, strides = tuple(tensor.shape[: tensor.ndim]), None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    writeable = not flags & (_READ_ONLY | _IS_COPY)
    return ArrayDescription(
        (tensor.data or 0) + tensor.offset, shape, dtype, strides, capsule, writeable
    )


def can_export(array: Any) -> bool:
    size = array.dtype.itemsize
    return array.dtype in _TYPES and not any(n % size for n in (array.address, *array.strides))


def export(array: Any, device: tuple[int, int]) -> Any:
    """A capsule of `array`, which has the attributes of a ArrayDescription."""
    if not can_export(array):
        raise BufferError(f"DLPack cannot describe {array!r} with strides {array.strides}")
    # NumPy makes the capsule, from an array that is never read, so that the deleter is C code.
    capsule = np.asarray(_Disguise(array)).__dlpack__()
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    tensor.device_type, tensor.ordinal = device
    tensor.code, tensor.bits = _TYPES[array.dtype]
    return capsule


class _Disguise:
    def __init__(self, array: Any) -> None:
        size = array.dtype.itemsize
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address or size, False),
            "shape": array.shape,
            "strides": array.strides,
            "typestr": np.dtype(np.complex128 if size == 16 else f"u{size}").str,
        }


class DLPackExport:
    """Offers an array to a consumer that will use it on the stream where it is being made."""

    def __init__(self, array: Any, device: tuple[int, int]) -> None:
        self._array, self._device = array, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **ignored: Any) -> Any:
        return export(self._array, self._device)
