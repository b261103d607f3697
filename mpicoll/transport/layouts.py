"""One word that says what a message's bytes are. Part of the engine, see `transfers`.

From its lowest bit: the form, a code for the dtype, the order, the number of axes, and the lengths
of all but the first axis, which follows from the size. An array that this cannot express is
DESCRIBED: the bits above the order are then the hash of a description that was sent ahead.
"""

import ml_dtypes
import numpy as np

from ..dtypes import REDUCIBLE
from .primitives import load
from .transfers import Slots

FORM = 3
OFFER = 3
"""Beside the forms of `arrays`: the announcement of an array on a device."""
_CODE_AT, AXES_AT, _LENGTHS_AT = 2, 8, 11
FORTRAN = 1 << AXES_AT - 1
"""The bytes are in Fortran's order."""
MOST_AXES = 7
_LENGTH_BITS = 52
PICKLE, DESCRIBED = 1 << _CODE_AT, 2 << _CODE_AT
FIRST_CODE = 3

_BYTE = np.dtype(np.uint8)
_FLOAT8 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))
DTYPES = (*[_BYTE] * FIRST_CODE, *REDUCIBLE, *_FLOAT8)
CODES = {dtype: code for code, dtype in enumerate(DTYPES) if code >= FIRST_CODE}


def code_of(layout: int) -> int:
    return (layout & FORTRAN - 1) >> _CODE_AT


def axes_of(layout: int) -> int:
    return (layout >> AXES_AT) & MOST_AXES


def pack_layout(code: int, axes: int, shape: Slots) -> int:
    """The word for an array, or 0 if it has to be described."""
    if axes > MOST_AXES:
        return 0
    layout = code << _CODE_AT | axes << AXES_AT
    for axis in range(1, axes):
        width, length = _LENGTH_BITS // (axes - 1), load(shape, axis)
        if length == 0 or length >> width != 0:
            return 0
        layout |= length << (_LENGTHS_AT + (axis - 1) * width)
    return layout


def _later_length(layout: int, axis: int) -> int:
    width = _LENGTH_BITS // (axes_of(layout) - 1)
    return (layout >> (_LENGTHS_AT + (axis - 1) * width)) & ((1 << width) - 1)


def axis_length(layout: int, elements: int, axis: int) -> int:
    if axis > 0:
        return _later_length(layout, axis)
    for later in range(1, axes_of(layout)):
        elements //= _later_length(layout, later)
    return elements
