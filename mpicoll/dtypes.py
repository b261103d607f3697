"""Which dtypes can be moved and reduced, and how a dtype is named between ranks."""

import pickle
from functools import lru_cache
from typing import Any, Literal, cast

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

EXTENDED: tuple[DType, ...] = tuple(
    dtype for dtype in map(np.dtype, (np.longdouble, np.clongdouble)) if dtype not in REDUCIBLE
)
"""Long doubles. No backend has kernels for them, so Python reduces them."""

_EXACT = (BOOL, *INTEGERS)
ReductionName = Literal["sum", "prod", "max", "min", "avg", "band", "bor", "bxor"]
REDUCTIONS: dict[Any, tuple[DType, ...]] = {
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

_NAMES = {dtype: str(dtype) for dtype in REDUCIBLE}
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


def name_reduction(op: object) -> ReductionName:
    """The canonical name of reduction `op`."""
    choices = ", ".join(REDUCTIONS)
    if not isinstance(op, str):
        raise TypeError(f"op must be a string, one of {choices}, or a function; got {op!r}")
    reduction = op.strip().lower()
    if reduction not in REDUCTIONS:
        raise ValueError(f"unknown op {op!r}; expected one of {choices}")
    return cast(ReductionName, reduction)


def check_reduction(op: object, dtype: DType) -> ReductionName:
    """The canonical name of reduction `op`, which must be defined for `dtype`."""
    reduction = name_reduction(op)
    double = np.dtype(float if dtype.kind == "f" else complex)
    if (double if dtype in EXTENDED else dtype) not in REDUCTIONS[reduction]:
        defined = ", ".join(map(str, REDUCTIONS[reduction]))
        raise TypeError(f"op {reduction!r} is not defined for {dtype}; it takes {defined}")
    return reduction


def clear_padding(array: np.ndarray) -> None:
    """Zero the bytes of contiguous long doubles that hold no value: 6 of 16 on x86."""
    if np.finfo(np.longdouble).nmant == 63:
        array.reshape(-1).view(np.uint8).reshape(-1, np.longdouble().itemsize)[:, 10:] = 0


def has_gaps(dtype: DType) -> bool:
    """Whether some of an element's bytes belong to no field, as in a view of some fields."""
    if dtype.names is None:
        return dtype.subdtype is not None and has_gaps(dtype.base)
    fields = sorted((dtype.fields[name][1], name) for name in dtype.names)  # type: ignore[index]
    ends = [0, *(offset + dtype[name].itemsize for offset, name in fields)]
    starts = [*(offset for offset, _ in fields), dtype.itemsize]
    return starts != ends or any(has_gaps(dtype[name]) for name in dtype.names)


def encode(dtype: DType) -> str | bytes:
    """A form of `dtype` that is quick to send, cannot change and that `decode` restores."""
    return _NAMES.get(dtype) or pickle.dumps(dtype)


def decode(encoded: str | bytes) -> DType:
    """The dtype that `encode` was given. A record's is new each time, as its names can change."""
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
