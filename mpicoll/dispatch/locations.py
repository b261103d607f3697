"""minloc and maxloc."""

from typing import Any

import numpy as np

from .. import arrays, dtypes
from ..arrays import CPU, Operand
from ..collectives import ALLREDUCE
from .arguments import check_out
from .composites import Runner, Steps, delivered, on_host

_INDEX = np.dtype(np.int64)
_NO_INDEX = np.iinfo(_INDEX).max
_MOST_IN_SHORT = 1024


def locate(engine: Runner, reduction: str, x: Any, index: Any, out: Any) -> tuple[Any, Any]:
    """minloc or maxloc: the extreme, and then the lowest index among those who have it."""
    with Steps(engine, f"{reduction}loc") as steps:
        mine = steps.rank if index is None else index
        is_one_index = type(mine) is int and abs(mine) <= _NO_INDEX
        if is_one_index and out is None and isinstance(x, int | float):
            engine.converted = None
            best = steps.run(ALLREDUCE, x, None, reduction)
            x = x if engine.converted is None else engine.converted.item()
            return best, steps.run(
                ALLREDUCE, mine if x == best or x != x else _NO_INDEX, None, "min"
            )
        if is_one_index and _is_short_vector(x, out):
            x, (first, second) = x.copy(), out or (None, None)
            best = steps.run(ALLREDUCE, x, first, reduction)
            indices = steps.locally(lambda: np.where((x == best) | (x != x), mine, _NO_INDEX))
            return best, steps.run(ALLREDUCE, indices, second, "min")
        source, targets, indices = steps.locally(_check_location, x, index, out, steps.rank)
        values = steps.locally(on_host, source)
        places = [_place(each, values, indices) for each in targets]
        best = steps.run(ALLREDUCE, values, places[0], reduction)
        indices = steps.locally(_candidates, values, best, indices, places[1])
        indices = steps.run(ALLREDUCE, indices, indices, "min")
    results = zip((best, indices), places, targets, out or (None, None), strict=True)
    best, indices = (
        given if result is place else delivered(result, source, target, given)
        for result, place, target, given in results
    )
    return best, indices


def _is_short_vector(x: Any, out: Any) -> bool:
    """Whether the first step's own check of `x` and `out` is all that they need."""
    if type(x) is not np.ndarray or x.ndim != 1 or len(x) > _MOST_IN_SHORT:
        return False
    if out is None:
        return True
    if type(out) is not tuple or len(out) != 2 or not type(out[0]) is type(out[1]) is np.ndarray:
        return False
    return bool(out[1].dtype is _INDEX and out[1].shape == x.shape and out[1].flags.writeable)


def _place(target: Operand | None, *inputs: Any) -> np.ndarray | None:
    """The array of `target`, if a step may write it while the inputs are still needed."""
    if target is None or target.device != CPU or not target.data.dtype.isnative:
        return None
    return None if any(np.may_share_memory(target.data, x) for x in inputs) else target.data


def _check_location(x: Any, index: Any, out: Any, rank: int) -> tuple[Operand, list[Any], Any]:
    arrays.check_arithmetic(source := arrays.adopt(x), "x")
    shape, targets = source.data.shape, [None, None]
    indices = rank if index is None else on_host(arrays.adopt(index, "index"))
    if index is not None and (indices.dtype.kind not in "iu" or indices.shape not in ((), shape)):  # type: ignore[union-attr]
        raise TypeError(f"index must be an integer, or integers of the shape of x, {shape}")
    if out is None:
        return source, targets, indices
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError("out must be a pair of arrays, for the values and the indices")
    places = [arrays.adopt_out(each) for each in out]
    check_out(places[0], dtypes.native(source.data.dtype), shape)
    check_out(places[1], _INDEX, shape)
    return source, places, indices


def _candidates(values: np.ndarray, best: np.ndarray, indices: Any, out: Any) -> np.ndarray:
    """Its index where this rank has the extreme, else _NO_INDEX. Branches would be slower."""
    has_lost = values != best
    if values.dtype not in dtypes.INTEGERS:
        has_lost &= values == values
    indices, out = (
        np.asarray(indices, _INDEX),
        np.empty(values.shape, _INDEX) if out is None else out,
    )
    np.multiply(has_lost, np.subtract(_NO_INDEX, indices), out)
    return np.add(out, indices, out)
