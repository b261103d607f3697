"""Having compiled code view PyTorch's ordinary tensors."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays.frameworks import Torch
from ...dtypes import BFLOAT16, BOOL, FLOATS, INTEGERS
from . import library
from .records import _record, words_of

READER, FALLBACK, DTYPES, TANGENTS, LEVEL, GRAD_FN, IS_NEG, STORAGE_OFFSET = range(8)
"""The items of the tuple that `view_tensor` is bound to."""
MOST_TENSOR_AXES = 16
NEW_FROM_DESCR, SET_BASE = 94, 282
_DLPACK_MAJOR, _DESCRIBE = 1, 5
_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "b": 6}
_pointer_in = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@_record
class TensorReader(ctypes.Structure):
    """It begins as DLPack's DLTensor does."""

    data: int
    device: int
    ndim_and_dtype: int
    shape: int
    strides: int
    byte_offset: int
    steps: int
    is_flat: int
    """Whether only contiguous tensors are viewed, as 1-d, and whatever autograd knows of them."""
    describe: int
    new_array: int
    set_base: int
    tensor: int
    parameter: int
    ndarray: int
    none: int
    false: int


def numpy_function(index: int) -> int:
    """The address of a function in the table that NumPy gives C extensions."""
    return int(_pointer_in(np._core.multiarray._ARRAY_API, None)[index])  # type: ignore[attr-defined]


def accelerate(framework: Torch) -> None:
    """Replace its `view` and `plain`, if this PyTorch has DLPack's table."""
    torch = framework.module
    if (capsule := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return
    table = _pointer_in(capsule, b"dlpack_exchange_api")
    if table[0] & 0xFFFFFFFF != _DLPACK_MAJOR or not table[_DESCRIBE]:
        return
    dtypes = {
        1 << 16 | 8 * dtype.itemsize << 8 | _CODES["V" if dtype == BFLOAT16 else dtype.kind]: dtype
        for dtype in (BOOL, *INTEGERS, *FLOATS)
    }
    # Where forward mode keeps its level under another name, every tensor goes to the fallback.
    names = tuple(map(sys.intern, ("_current_level", "grad_fn", "is_neg", "storage_offset")))

    def bound(fallback: Callable[[Any], Any], is_flat: bool) -> Any:
        steps = np.empty(MOST_TENSOR_AXES, np.int64)
        reader = TensorReader(steps=steps.ctypes.data, is_flat=is_flat, describe=table[_DESCRIBE])
        reader.new_array, reader.set_base = map(numpy_function, (NEW_FROM_DESCR, SET_BASE))
        reader.tensor, reader.parameter = id(torch.Tensor), id(torch.nn.Parameter)
        reader.ndarray, reader.none, reader.false = map(id, (np.ndarray, None, False))
        words, tangents = words_of(reader), vars(torch.autograd.forward_ad)
        return library.load().bind(
            "view_tensor", (words, fallback, dtypes, tangents, *names, steps)
        )

    vars(framework).update(view=bound(framework.view, False), plain=bound(framework.plain, True))
