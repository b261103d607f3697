"""Checks of the attributes that operators share."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from ..collectives import UNKNOWN, Shape, as_integer
from ..communicator import Communicator, by_id
from ..dtypes import DType, native
from ..world import get_comm

Error = TypeVar("Error", bound=Exception)

_PADDLE_DTYPES = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    **dict(enumerate(["uint8", "int8", "bfloat16", "complex64", "complex128"], start=20)),
}


def naming(name: str, error: Error) -> Error:
    """`error`, with operator `name` at the start of its message."""
    if type(error) in (TypeError, ValueError) and not str(error).startswith(name):
        error.args = (f"{name}: {error}",)
    return error


def ring(
    name: str, ring_id: Any, nranks: Any = None, rank: Any = None, is_local: bool = False
) -> Communicator:
    """The ring of operator `name`. Unless `is_local`, peers hear of a wrong `nranks` or `rank`."""
    try:
        comm = by_id[ring_id]
    except (KeyError, TypeError):
        try:
            comm = get_comm(at_least("ring_id", ring_id, 0))
        except (TypeError, ValueError) as error:
            raise naming(name, error) from None
    if nranks is not None and nranks != comm.size:
        misplaced = f"nranks is {nranks!r}, but ring {comm.ring_id} has size {comm.size}"
    elif rank is not None and rank != comm.rank:
        misplaced = f"rank is {rank!r}, but this is rank {comm.rank} of ring {comm.ring_id}"
    else:
        return comm
    if is_local:
        raise naming(name, ValueError(misplaced))
    comm.reject(name, ValueError(misplaced))


def at_least(name: str, value: Any, least: int) -> int:
    """Attribute `name` as an int of `least` or more."""
    number = as_integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def as_shape(name: str, value: Any) -> Shape:
    """Attribute `name` as a shape, in which -1 or None is an unknown length."""
    lengths = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(lengths, Iterable):
        raise TypeError(f"{name} must be a sequence of lengths, got {value!r}")
    each = f"each length in {name}"
    return tuple(UNKNOWN if n is None else at_least(each, n, UNKNOWN) for n in lengths)


def as_dtype(value: Any) -> DType:
    """A dtype from NumPy's, a framework's, its name or Paddle's number for it."""
    spelling = value
    if isinstance(value, int | np.integer):
        spelling = _PADDLE_DTYPES.get(int(value), "unknown")
    elif not isinstance(value, type | str | np.dtype):
        spelling = str(value).rpartition(".")[2]  # As in torch.float32.
    try:
        return native(np.dtype(spelling))
    except TypeError:
        raise TypeError(
            f"dtype {value!r} is neither a dtype nor Paddle's number for one, such as 5 for float32"
        ) from None


def fits(shape: Shape, pattern: Shape) -> bool:
    """Whether two shapes are equal where both are known."""
    return len(shape) == len(pattern) and all(
        n == m or UNKNOWN in (n, m) for n, m in zip(shape, pattern, strict=True)
    )
