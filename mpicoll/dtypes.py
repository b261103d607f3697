"""Which dtypes can be moved and reduced, and how a dtype is named between ranks."""

import pickle
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
)
HALVES: tuple[DType, ...] = (np.dtype(np.float16), BFLOAT16)
FLOATS: tuple[DType, ...] = (*HALVES, np.dtype(np.float32), np.dtype(np.float64))
COMPLEXES: tuple[DType, ...] = (np.dtype(np.complex64), np.dtype(np.complex128))
REDUCIBLE: tuple[DType, ...] = (BOOL, *INTEGERS, *FLOATS, *COMPLEXES)

_EXACT = (BOOL, *INTEGERS)
REDUCTIONS: dict[str, tuple[DType, ...]] = {
    "sum": REDUCIBLE,
    "prod": REDUCIBLE,
    "max": (*_EXACT, *FLOATS),
    "min": (*_EXACT, *FLOATS),
    "avg": (*FLOATS, *COMPLEXES),
    "band": _EXACT,
    "bor": _EXACT,
    "bxor": _EXACT,
}
"""Each reduction, with the dtypes it is defined for."""

_ON_BOOL = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}


def native(dtype: DType) -> DType:
    """`dtype` in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def accumulator(dtype: DType) -> DType:
    """The dtype in which partial reductions of `dtype` are held."""
    return np.dtype(np.float32) if dtype in HALVES else dtype


def logical(reduction: str) -> str:
    """The bitwise reduction that `reduction` amounts to on bool."""
    return _ON_BOOL.get(reduction, reduction)


def check_movable(dtype: DType) -> None:
    """Refuse dtypes whose bytes mean nothing in another process."""
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds Python objects; use broadcast_object, allgather_object, "
            "gather_object, scatter_object or send_object"
        )


def name_reduction(op: object) -> str:
    """The canonical name of reduction `op`."""
    choices = ", ".join(REDUCTIONS)
    if not isinstance(op, str):
        raise TypeError(f"op must be a string, one of {choices}; got {op!r}")
    reduction = op.strip().lower()
    if reduction not in REDUCTIONS:
        raise ValueError(f"unknown op {op!r}; expected one of {choices}")
    return reduction


def check_reduction(op: object, dtype: DType) -> str:
    """The canonical name of reduction `op`, which must be defined for `dtype`."""
    reduction = name_reduction(op)
    if dtype not in REDUCTIONS[reduction]:
        defined = ", ".join(map(str, REDUCTIONS[reduction]))
        raise TypeError(f"op {reduction!r} is not defined for {dtype}; it takes {defined}")
    return reduction


@lru_cache(maxsize=256)
def encode(dtype: DType) -> str | bytes:
    """A form of `dtype` that is quick to send and that `decode` restores."""
    return str(dtype) if dtype in REDUCIBLE else pickle.dumps(dtype)


@lru_cache(maxsize=256)
def decode(encoded: str | bytes) -> DType:
    """The dtype that `encode` was given."""
    dtype: DType = np.dtype(encoded) if isinstance(encoded, str) else pickle.loads(encoded)
    return dtype


@lru_cache(maxsize=256)
def identify(encoded: str | bytes) -> str:
    """Text that is the same in all processes for equal dtypes, which a pickle is not."""
    return _spell(decode(encoded))


def _spell(dtype: DType) -> str:
    if dtype.subdtype is not None:
        return f"{_spell(dtype.base)}{list(dtype.shape)}"
    if dtype.names is None or dtype.fields is None:
        return str(dtype)
    fields = (f"{n!r}: {_spell(dtype[n])} at {dtype.fields[n][1]}" for n in dtype.names)
    return f"{{{', '.join(fields)}}} in {dtype.itemsize} bytes"
