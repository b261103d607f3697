"""minloc and maxloc."""

from typing import Any

import numpy as np

from .. import arrays, dtypes
from ..arrays import CPU, Operand
from ..collectives import ALLREDUCE
from ..transport.cores import MISS
from .arguments import check_out
from .composites import Steps, delivered, on_host, stay_in_step, step
from .engine import Engine

_INDEX = np.dtype(np.int64)
_NO_INDEX = np.iinfo(_INDEX).max
_STEPS = {
    reduction: (step(ALLREDUCE, f"{reduction}loc"), step(ALLREDUCE, f"{reduction}loc of indices"))
    for reduction in ("min", "max")
}


def locate_plain(engine: Engine, run: Any, reduction: str, x: Any, index: Any, out: Any) -> Any:
    """`locate` for arguments that `run` checks by itself. MISS, with nothing done, for others."""
    ring, steps = engine.ring, _STEPS[reduction]
    index, shared_errors = ring.rank if index is None else index, ring.shared_errors
    try:
        if type(x) is np.ndarray or out is not None:
            return engine.channel.locate(run, steps, reduction, x, index, out)
        index = int(index) if isinstance(index, np.integer) else index
        if isinstance(x, np.generic):
            found = engine.channel.locate(run, steps, reduction, np.asarray(x), index, None)
            return found if found is MISS else (found[0][()], found[1][()])
        if not (isinstance(x, int | float) and type(index) is int and abs(index) <= _NO_INDEX):
            return MISS
        (promotion := engine.promotion).converted = None
        best = run(steps[0], x, None, reduction)
        x = x if promotion.converted is None else promotion.converted.item()
        return best, run(steps[1], index if x == best or x != x else _NO_INDEX, None, "min")
    except BaseException as error:
        stay_in_step(ring, shared_errors, error)
        raise


def locate(engine: Engine, reduction: str, x: Any, index: Any, out: Any) -> Any:
    """minloc or maxloc: the extreme, and then the lowest index among those who have it."""
    if (found := locate_plain(engine, engine.run, reduction, x, index, out)) is not MISS:
        return found
    with Steps(engine, f"{reduction}loc") as steps:
        source, targets, indices = steps.locally(_check_location, x, index, out, steps.rank)
        values = steps.locally(on_host, source)
        places = [_place(each, values, indices) for each in targets]
        best = engine.run(_STEPS[reduction][0], values, places[0], reduction)
        indices = steps.locally(_candidates, values, best, indices, places[1])
        indices = engine.run(_STEPS[reduction][1], indices, indices, "min")
    results = zip((best, indices), places, targets, out or (None, None), strict=True)
    best, indices = (
        given if result is place else delivered(result, source, target, given)
        for result, place, target, given in results
    )
    return best, indices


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
    if np.result_type(indices) == np.uint64 and np.any(indices > _NO_INDEX):
        raise ValueError("index must fit in an int64")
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
