"""The buffer specifications that are quick to read: a NumPy array, with its own datatype or none.

These functions give None for all others, and for bad ones. `buffers` reads every kind.
"""

from itertools import accumulate
from typing import Any

from mpi4py import MPI
from numpy import ndarray

from .buffers import DTYPES

_IN_PLACE = MPI.IN_PLACE
_DTYPES_BY_ID = {
    id(each): DTYPES.get(each.handle) for each in vars(MPI).values() if type(each) is MPI.Datatype
}


def flat(spec: Any, sharers: Any = None) -> Any:
    """The elements that `spec` names. A count is that of each rank of `sharers`, if given."""
    if (kind := type(spec)) is ndarray:
        return spec if spec.ndim == 1 else spec.ravel("K") if spec.flags.forc else None
    if kind is not list and kind is not tuple:
        return None
    if len(spec) == 2:
        (array, datatype), count = spec, None
    elif len(spec) == 3:
        array, count, datatype = spec
    else:
        return None
    if type(array) is not ndarray or _DTYPES_BY_ID.get(id(datatype)) is not array.dtype:
        return None
    if array.ndim != 1 and (array := flat(array)) is None:
        return None
    if count is None:
        return array
    if type(count) is not int:
        return None
    count *= 1 if sharers is None else sharers.size
    return array if count == len(array) else array[:count] if 0 <= count < len(array) else None


def operand(spec: Any, out: Any) -> Any:
    """The input of a reduction into `out`, if mpi4py would take the two together."""
    if spec is _IN_PLACE:
        return out
    x = flat(spec)
    return x if x is None or out is None or len(x) == len(out) else None


def packed(spec: Any, size: int) -> Any:
    """The elements and the counts, if the blocks lie in order from the start, with no gaps."""
    if (type(spec) is not list and type(spec) is not tuple) or not 2 <= len(spec) <= 4:
        return None
    array, counts, starts = spec[0], spec[1], spec[2] if len(spec) == 4 else None
    if type(array) is not ndarray:
        return None
    if len(spec) > 2 and _DTYPES_BY_ID.get(id(spec[-1])) is not array.dtype:
        return None
    if type(counts) is tuple and len(spec) < 4:
        counts, starts = counts if len(counts) == 2 else (None, None)
    if type(counts) is not list and (counts := _as_list(counts)) is None:
        return None
    if len(counts) != size or type(counts[0]) is not int:
        return None
    if starts is None:
        total = sum(counts)
    else:
        if type(starts) is not list and (starts := _as_list(starts)) is None:
            return None
        ends = [0, *accumulate(counts)]
        total = ends.pop()
        if starts != ends:
            return None
    if (array.ndim != 1 and (array := flat(array)) is None) or type(total) is not int:
        return None
    if total == len(array):
        return array, counts
    return (array[:total], counts) if 0 <= total < len(array) else None


def _as_list(values: Any) -> list[Any] | None:
    if type(values) is ndarray and values.ndim == 1:
        return values.tolist()
    return list(values) if type(values) is tuple else None
