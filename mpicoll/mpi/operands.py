"""The operands of lower-case reductions as bytes. Most are numbers, whose pickles are slow.

The first byte says what follows: 0 for a pickle, or an index of `_DTYPES`. Any higher one begins
what `marshal` writes.
"""

import marshal
from typing import Any

import numpy as np
from mpi4py import MPI

_NUMBERS = {bool, int, float, complex}
_DTYPES: list[Any] = [None, *map(np.dtype, "?bhilBHILefdFD")]
_PREFIXES = {dtype.type: bytes([n]) for n, dtype in enumerate(_DTYPES) if n}
_LAST_PREFIX = len(_DTYPES) - 1

_dumps, _loads = MPI.pickle.dumps, MPI.pickle.loads


def dump_operand(value: Any, most: int) -> bytes:
    """Nothing if it would take over `most` bytes."""
    if type(value) in _NUMBERS:
        data = marshal.dumps(value)
    elif prefix := _PREFIXES.get(type(value)):
        data = prefix + value.data
    elif type(nbytes := getattr(value, "nbytes", None)) is int and nbytes > most:
        return b""
    else:
        data = b"\0" + _dumps(value)
    return data if len(data) <= most else b""


def load_operand(data: bytes) -> Any:
    if (kind := data[0]) > _LAST_PREFIX:
        return marshal.loads(data)
    return np.ndarray((), _DTYPES[kind], data, 1)[()] if kind else _loads(data[1:])
