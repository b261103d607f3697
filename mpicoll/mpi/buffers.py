"""mpi4py's buffer specifications, as flat NumPy views.

What is valid but not for mpicoll raises `Unsupported`. Any other exception means that mpi4py
refuses the specification too, before it communicates.
"""

import os
from array import ArrayType
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import add, index
from typing import Any

import numpy as np
from mpi4py import MPI

from ..arrays import adopt
from ..arrays.frameworks import Torch, framework_of
from ..dtypes import BFLOAT16, DType

Array = np.ndarray[Any, Any]

BYTE: DType = np.dtype(np.uint8)
OPAQUE: DType = np.dtype("V1")
"""For bytes of mpicoll's own, which so cannot meet a buffer of the program's."""
_CODES: dict[Any, str] = {
    "B": "BYTE PACKED UNSIGNED_CHAR UINT8_T",
    "b": "SIGNED_CHAR INT8_T INTEGER1",
    "S1": "CHAR CHARACTER",
    "U1": "WCHAR",
    "?": "C_BOOL CXX_BOOL",
    "h": "SHORT INT16_T INTEGER2",
    "H": "UNSIGNED_SHORT UINT16_T",
    "i": "INT INT32_T INTEGER4",
    "I": "UNSIGNED UINT32_T",
    "l": "LONG",
    "L": "UNSIGNED_LONG",
    "p": "AINT",
    "i8": "LONG_LONG INT64_T INTEGER8 OFFSET COUNT",
    "u8": "UNSIGNED_LONG_LONG UINT64_T",
    "e": "FLOAT16_T",
    BFLOAT16: "BFLOAT16_T",
    "f": "FLOAT REAL4",
    "d": "DOUBLE REAL8",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX CXX_FLOAT_COMPLEX COMPLEX8",
    "D": "C_DOUBLE_COMPLEX CXX_DOUBLE_COMPLEX COMPLEX16",
    "G": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}
DTYPES: dict[int, DType] = {
    datatype.handle: np.dtype(code)
    for code, names in _CODES.items()
    for name in names.split()
    if (datatype := getattr(MPI, name, None))
}
"""The dtype of each elementary datatype of this MPI library, by handle."""
NUMBERS = {dtype: number for number, dtype in enumerate(dict.fromkeys(map(np.dtype, _CODES)), 1)}
"""A number for each of those dtypes that is the same on all ranks."""

CODES = {code: DTYPES[MPI.Datatype.fromcode(code).handle] for code in "?bhilqBHILQfdFD"}
"""The usual datatypes that are given as a letter."""
VIEWERS: dict[type, Callable[[Any], Array | None]] = {
    **dict.fromkeys((ArrayType, memoryview), np.asarray),
    **dict.fromkeys((bytes, bytearray), partial(np.frombuffer, dtype=BYTE)),
}
"""By type, a quick way to the memory of a buffer, if it has one. Tensors' types come when seen."""

_DLPACK_CPU = 1
_HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dri")))
_NO_DTYPE = "the datatype is derived, or has no NumPy dtype"
SEQUENCES = (list, tuple)
_DATATYPES = (MPI.Datatype, str)


class Unsupported(Exception):
    """Says why MPI has to run a call."""


class Blocks:
    """One block of an array for each rank, at any displacements."""

    __slots__ = ("_parts", "counts", "dtype", "joined")

    def __init__(self, array: Array, counts: list[int], starts: list[int] | None) -> None:
        self.counts, self.dtype = counts, array.dtype
        self._parts: list[Array] = []
        if min(counts) < 0:
            raise ValueError("negative count")
        first, total = 0, sum(counts)
        if starts is not None and starts != (packed := [0, *accumulate(counts[:-1])]):
            used = [each for each in zip(starts, counts, packed, strict=True) if each[1]]
            shifts = {start - place for start, _, place in used}
            if len(shifts) > 1:
                self._parts = [_slice(array, start, count) for start, count, _ in used]
                array = np.empty(total, array.dtype)
            elif shifts:
                first = shifts.pop()
        self.joined = _slice(array, first, total) if first or total != len(array) else array
        """The blocks in rank order: a view if they lie so, or else room for a copy."""

    def pack(self) -> Array:
        """Fill `joined` from the blocks, and return it."""
        return np.concatenate(self._parts, out=self.joined) if self._parts else self.joined

    def unpack(self) -> None:
        """Fill the blocks from `joined`."""
        start = 0
        for part in self._parts:
            part[:] = self.joined[start : start + len(part)]
            start += len(part)

    def block(self, rank: int) -> Array:
        """The part of `joined` for `rank`, with that block's values."""
        start = sum(self.counts[:rank])
        view = self.joined[start : start + self.counts[rank]]
        if self._parts and len(view):
            view[:] = self._parts[sum(map(bool, self.counts[:rank]))]
        return view


def elements(spec: Any, written: bool, blocks: int = 1) -> Array:
    """The elements that `spec` names, where its count is that of each of `blocks` blocks."""
    if isinstance(spec, SEQUENCES):
        buffer, count, start, datatype = _fields(spec, SEQUENCES)
    else:
        buffer, count, start, datatype = spec, None, None, None
    if count is None and start is None:
        array = _view(buffer, datatype, written, None)
    else:
        start = 0 if start is None else index(start)
        count = None if count is None else index(count) * blocks
        if start < 0 or (count or 0) < 0 or (count and buffer is None):
            raise ValueError("bad count or displacement")
        array = _view(buffer, datatype, written, None if count is None else start + count)
        if start > len(array):
            raise ValueError("displacement out of bounds")
        array = array[start:] if count is None else _slice(array, start, count)
    if len(array) % blocks:
        raise ValueError("unequal blocks")
    return array


def uneven(spec: Any, written: bool, size: int) -> Blocks:
    """The blocks that a specification with counts and displacements names."""
    fields = _fields(spec, tuple) if isinstance(spec, SEQUENCES) else (spec, None, None, None)
    buffer, counts, starts, datatype = fields
    if starts is not None:
        if type(starts) is not list and _is_integer(starts):
            starts = [index(starts) * rank for rank in range(size)]
        starts = integers(starts, size)
    if counts is None:
        array = _view(buffer, datatype, written, None)
        each, more = divmod(len(array), size)
        return Blocks(array, [each + (rank < more) for rank in range(size)], starts)
    if type(counts) is not list and _is_integer(counts):
        counts = [counts] * size
    counts = integers(counts, size)
    reach = sum(counts) if starts is None else max(map(add, starts, counts))
    return Blocks(_view(buffer, datatype, written, reach), counts, starts)


def mixed(spec: Any, written: bool, size: int) -> Blocks:
    """The blocks, as bytes, of a specification with a datatype for each rank."""
    if len(spec) == 2:
        (buffer, datatypes), counts, starts = spec, [1] * size, [0] * size
    elif len(spec) == 3:
        buffer, (counts, starts), datatypes = spec
    else:
        buffer, counts, starts, datatypes = spec
    widths = [_dtype(datatypes[rank]).itemsize for rank in range(len(datatypes))]
    if counts is None and starts is None:
        counts, starts = [1] * size, [0] * size
    lengths = [n * width for n, width in zip(integers(counts, size), widths, strict=True)]
    return uneven((buffer, lengths, integers(starts, size), MPI.BYTE), written, size)


def is_in_place(spec: Any) -> bool:
    if isinstance(spec, SEQUENCES):
        return len(spec) > 1 and spec[0] is MPI.IN_PLACE
    return spec is MPI.IN_PLACE or spec is None


def integers(values: Any, size: int) -> list[int]:
    """`values`, which must be one integer for each rank."""
    if len(values) != size:
        raise ValueError("not one for each rank")
    values = values.tolist() if type(values) is np.ndarray else values
    return [index(values[rank]) for rank in range(size)]  # A dict will do too.


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _fields(spec: Sequence[Any], pairs: Any) -> Sequence[Any]:
    """Buffer, count, displacement and datatype. A count of a type in `pairs` holds the next too."""
    if len(spec) == 2:
        (buffer, count), datatype = spec, None
        if isinstance(count, _DATATYPES):
            return buffer, None, None, count
    elif len(spec) == 3:
        buffer, count, datatype = spec
    else:
        return spec
    count, start = count if isinstance(count, pairs) else (count, None)
    return buffer, count, start, datatype


def _dtype(datatype: Any) -> DType:
    if isinstance(datatype, str):
        datatype = MPI.Datatype.fromcode(datatype)
    if (dtype := DTYPES.get(datatype.handle)) is None:
        raise Unsupported(_NO_DTYPE)
    return dtype


def _view(buffer: Any, datatype: Any, written: bool, reach: int | None) -> Array:
    """All of `buffer` in the order of memory. `reach` is how many elements the counts ask for."""
    dtype = None if datatype is None else _dtype(datatype)
    if type(buffer) is not np.ndarray:
        buffer = _adopt(buffer, dtype, reach)
    flags = buffer.flags
    if not flags.forc or (written and not flags.writeable):
        raise ValueError("not contiguous, or read-only")
    array: Array = buffer if buffer.ndim == 1 else buffer.ravel("K")
    if dtype is None:
        if array.dtype not in NUMBERS:
            return array.view(_dtype(array.data.format.lstrip("@<")))
        return array
    if array.dtype is dtype:
        return array
    if array.dtype.hasobject:
        raise Unsupported("the array holds objects")
    raw = array.view(BYTE)
    return (raw if reach is None else raw[: len(raw) - len(raw) % dtype.itemsize]).view(dtype)


def _adopt(buffer: Any, dtype: DType | None, reach: int | None) -> Array:
    if isinstance(buffer, np.ndarray):
        return np.asarray(buffer)
    if buffer is MPI.IN_PLACE:
        raise Unsupported("IN_PLACE is given in an unusual way")
    if buffer is None or buffer is MPI.BOTTOM:
        if dtype is None:
            raise TypeError("no datatype")
        return np.empty(0, dtype)
    if isinstance(buffer, MPI.buffer) and buffer.obj is None:
        if _HAS_GPU:
            raise Unsupported("the buffer is a bare address, which may be a GPU's")
        if reach and buffer.address and not len(buffer):  # Its length is left to the count.
            length = reach * (dtype or BYTE).itemsize
            buffer = MPI.buffer.fromaddress(buffer.address, length, buffer.readonly)
    try:
        view = memoryview(buffer)
    except Exception:
        return _import(buffer, dtype)
    found = _dtype(view.format.lstrip("@<")) if dtype is None else BYTE
    if view.c_contiguous:
        return np.frombuffer(view, found)
    return np.asarray(view)


def _import(tensor: Any, dtype: DType | None) -> Array:
    """An array that has DLPack or the CUDA array interface in place of the buffer protocol."""
    framework = framework_of(tensor)
    if isinstance(framework, Torch) and (array := _plain_tensor(framework, tensor)) is not None:
        if not framework.is_accelerated:
            # This turns on the compiled `plain`, once the first ring has loaded the kernels.
            adopt(framework.wrap(np.empty(1)))
        if framework.is_accelerated:
            VIEWERS[type(tensor)] = partial(_plain_tensor, framework)
        if array.dtype in NUMBERS:
            return array
    memory: Any = MPI.buffer(tensor)
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] != _DLPACK_CPU:
        raise Unsupported("the buffer is on a device")
    try:
        return np.frombuffer(memory, np.from_dlpack(tensor).dtype if dtype is None else BYTE)
    except Exception:  # NumPy lacks some of DLPack's types.
        raise Unsupported(_NO_DTYPE) from None


def _plain_tensor(framework: Torch, tensor: Any) -> Array | None:
    return None if tensor.requires_grad or not tensor.is_cpu else framework.plain(tensor)


def _slice(array: Array, start: int, count: int) -> Array:
    if start < 0 or start + count > len(array):
        raise Unsupported("the counts reach outside the buffer")
    return array[start : start + count]
