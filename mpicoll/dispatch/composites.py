"""Calls that are several collectives with local work between them.

Their steps meet no other call, and a rank whose local work fails takes its place in the next step
with the error. Device arrays are staged on the host.
"""

import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from .. import arrays, dtypes, reductions
from ..arrays import CPU, Operand
from ..collectives import ALLREDUCE, ALLTOALLV, BARRIER, SCATTERV, Collective
from ..kernels.reference import numerics
from ..transport.ring import Ring
from . import numbers, requests
from .arguments import Arguments, Operands, check_out
from .objects import BROADCAST_OBJECT
from .requests import Request

_BYTE = np.dtype(np.uint8)
_NO_BYTES = np.empty(0, _BYTE)
_INDEX = np.dtype(np.int64)
_NO_INDEX = np.iinfo(_INDEX).max


class Runner(Protocol):
    ring: Ring
    run: Callable[..., Any]
    converted: np.ndarray | None

    def meet(self, request: Request, then: Callable[[], Any], signature: int = 0) -> Any: ...

    def reject(self, name: str, error: Exception) -> Any: ...


@lru_cache(maxsize=256)
def step(collective: Collective, name: str) -> Collective:
    return (collective.runs_as or collective).step_of(
        name, private=True, uneven=collective.uneven, joins=collective.joins
    )


class Steps:
    """The context of one composite call. Ctrl-C between its steps breaks the ring."""

    def __init__(self, engine: Runner, name: str) -> None:
        self.engine, self.name = engine, name
        self.rank, self.size = engine.ring.rank, engine.ring.size

    def __enter__(self) -> "Steps":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, Exception):
            self.engine.ring.give_up(error)

    def locally(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do `work`, which another step must follow."""
        try:
            return work(*arguments)
        except Exception as error:
            self.engine.reject(self.name, error)

    def run(self, collective: Collective, *arguments: Any) -> Any:
        return self.engine.run(step(collective, self.name), *arguments)


def on_host(operand: Operand) -> np.ndarray:
    data = operand.data if operand.device == CPU else operand.memory.to_host(operand.data)
    return np.asarray(data, dtypes.native(data.dtype))


def delivered(result: np.ndarray, model: Operand, target: Operand | None, out: Any) -> Any:
    """A result on the host, in `out` or in the type of `model`."""
    if target is not None:
        target.memory.copy(target.data, result)
        return out
    placed = result if model.device == CPU else model.memory.from_host(result)
    return arrays.present(placed, model, model.form)


class _Tree:
    """Reducing values that Python combines, in the pairwise order. They travel as pickles."""

    def __init__(self, steps: Steps, combine: Callable[[Any, Any], Any]) -> None:
        self._steps, self._combine = steps, partial(steps.locally, combine)

    def total(self, value: Any) -> Any:
        """The reduction, on rank 0."""
        rank, size = self._steps.rank, self._steps.size
        for distance in (1 << n for n in range((size - 1).bit_length())):
            sends = rank % (2 * distance) == distance
            for higher in self.shift(value, rank - distance if sends else None):
                value = self._combine(value, higher)
        return value

    def prefix(self, value: Any) -> Any:
        """The reduction up to this rank. Each round doubles the block whose total it has."""
        rank, size, block = self._steps.rank, self._steps.size, self.copy(value)
        for distance in (1 << n for n in range((size - 1).bit_length())):
            # Only a whole block's total is needed, and only if some rank lies beyond it.
            is_needed = (rank | 2 * distance - 1) + 1 < size
            sends = is_needed or rank < rank ^ distance < size
            for other in self.shift(block, rank ^ distance if sends else None):
                if is_needed:
                    pair = self.copy(other), block
                    block = self._combine(*pair if rank & distance else pair[::-1])
                if rank & distance:
                    value = self._combine(other, value)
        return value

    def shift(self, value: Any, destination: int | None) -> list[Any]:
        """Send `value`, unless to None. Returns what has come: one value or none."""
        data = _NO_BYTES if destination is None else self._steps.locally(_pickled, value)
        counts = [len(data) * (peer == destination) for peer in range(self._steps.size)]
        got = self._steps.run(ALLTOALLV, data, None, None, None, 0, 0, None, counts)
        return [self._steps.locally(pickle.loads, got)] if len(got) else []

    def share(self, value: Any) -> Any:
        """Rank 0's `value`."""
        data = _NO_BYTES if self._steps.rank else self._steps.locally(_pickled, value)
        return pickle.loads(self._steps.run(BROADCAST_OBJECT, data, None, None, 0, 0))

    def deal(self, values: Any) -> Any:
        """Item r of rank 0's `values`."""
        pickles = [] if self._steps.rank else [self._steps.locally(_pickled, v) for v in values]
        data, counts = np.concatenate([_NO_BYTES, *pickles]), list(map(len, pickles)) or None
        return pickle.loads(self._steps.run(SCATTERV, data, None, None, 0, 0, None, None, counts))

    def copy(self, value: Any) -> Any:
        return self._steps.locally(lambda: pickle.loads(_pickled(value).data))


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), _BYTE)


def _title(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def reduce_objects(engine: Runner, value: Any, op: Any) -> Any:
    with Steps(engine, "allreduce_object") as steps:
        if not reductions.is_function(op):
            op = steps.locally(lambda: numbers.on_objects(reductions.name_of(op)))
        engine.meet(Request(steps.name, _title(op)), bool)
        tree = _Tree(steps, op)
        return tree.share(tree.total(tree.copy(value)))


def needs_python(given: Arguments) -> bool:
    """Whether it is a reduction for which no backend has a kernel."""
    is_extended = isinstance(given.x, np.ndarray | np.generic) and given.x.dtype.char in "gG"
    return given.collective.reduces and (
        reductions.is_function(given.op) or (is_extended and bool(dtypes.EXTENDED))
    )


def reduce_in_python(engine: Runner, given: Arguments) -> Any:
    """Any reducing collective, with a function of the caller's or on long doubles."""
    collective, function = given.collective, given.op
    with Steps(engine, collective.name) as steps:
        rank, size = steps.rank, steps.size
        operands, request, value = steps.locally(_check_reduction, given, rank, size)
        engine.meet(request, bool)
        named = None if reductions.is_function(function) else request.reduction
        if operands.number is None:
            function = partial(_combine, named) if named else function
            function = partial(_keeping_dtype, function, value.dtype)
        tree, operand_count = _Tree(steps, function), len(collective.sources(rank, size, rank))
        if collective.prefix is None:
            value = tree.total(value)
            if collective.splits:
                cuts = np.cumsum(request.counts)[:-1] if request.counts else size
                value = tree.deal(None if rank else np.split(value, cuts, request.axis or 0))
            else:
                value = tree.share(value)
        else:
            value = tree.prefix(value)
            if not collective.prefix:
                value = [*tree.shift(value, rank + 1 if rank + 1 < size else None), None][0]
            engine.meet(Request(BARRIER.name, steps.name), bool)
    if not operand_count:
        value = _identity(named or given.op, operands)
    if value is None or (collective.to_root and rank != request.root):
        return None
    if operands.number is not None and operands.target is None:
        return value
    value = np.array(value, order="C", copy=None)
    if named and operand_count > 1:
        with numerics.standard_arithmetic():
            numerics.finish(flat := value.reshape(-1), named, operand_count, flat)
    if named:
        dtypes.clear_padding(value)
    return delivered(value, operands.source, operands.target, given.out)


def _check_reduction(given: Arguments, rank: int, size: int) -> tuple[Operands, Request, Any]:
    given, is_function = given.by_value(), reductions.is_function(given.op)
    requests.check_options(given, size)
    operands = Operands(given._replace(op="max") if is_function else given, rank, size)
    source, title = operands.source, _title(given.op) if is_function else None
    example = source and (source.data.shape, source.data.dtype, source.form)
    request = requests.check(given, example, operands.device, rank, size, title)
    assert source is not None
    value, shape = np.array(on_host(source)), list(source.data.shape)
    if request.axis is not None:
        shape[request.axis] = (
            request.counts[rank] if request.counts else shape[request.axis] // size
        )
    check_out(operands.target, value.dtype, tuple(shape))
    if operands.number is not None:  # They meet as Python's own do, whatever their type.
        return operands, request._replace(dtype=None, device=None), given.x
    return operands, request, value


def _combine(reduction: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    with numerics.standard_arithmetic():
        return numerics.combine(left, right, reduction)


def _keeping_dtype(function: Any, dtype: dtypes.DType, left: np.ndarray, right: np.ndarray) -> Any:
    result = np.asarray(function(left, right))
    if result.shape != left.shape:
        raise ValueError(f"op gave shape {result.shape} for operands of shape {left.shape}")
    if not np.can_cast(result.dtype, dtype, "same_kind"):
        raise TypeError(f"op gave {result.dtype} for operands of {dtype}; convert x first")
    return result.astype(dtype, copy=False)


def _identity(op: Any, operands: Operands) -> Any:
    assert operands.source is not None
    shape, dtype = operands.source.data.shape, dtypes.native(operands.source.data.dtype)
    value = reductions.identity(op, dtype) if type(op) is str else getattr(op, "identity", None)
    if value is None or operands.number is not None:
        return value
    return np.full(shape, np.array(value).astype(dtype))


def locate(engine: Runner, reduction: str, x: Any, index: Any, out: Any) -> tuple[Any, Any]:
    """minloc or maxloc: the extreme, and then the lowest index among those who have it."""
    with Steps(engine, f"{reduction}loc") as steps:
        if out is None and isinstance(x, int | float) and type(index) in (int, type(None)):
            engine.converted = None
            best = steps.run(ALLREDUCE, x, None, reduction)
            x = x if engine.converted is None else engine.converted.item()
            mine = steps.rank if index is None else index
            return best, steps.run(
                ALLREDUCE, mine if x == best or x != x else _NO_INDEX, None, "min"
            )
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
