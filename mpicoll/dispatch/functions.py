"""Reductions that Python computes: by a function, of objects, or of long doubles."""

import pickle
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes, reductions
from ..arrays import Operand, as_bytes
from ..collectives import ALLGATHERV, ALLREDUCE, ALLTOALLV, BARRIER, SCATTERV, Shape
from ..kernels.reference import numerics
from . import numbers, requests
from .arguments import Arguments, Operands, check_out
from .composites import Runner, Steps, delivered, on_host
from .objects import BROADCAST_OBJECT
from .requests import Meeting, Request

_BYTE = np.dtype(np.uint8)
_NO_BYTES = np.empty(0, _BYTE)
_NUMPYS = np.ndarray, np.generic
_LEAST_SLICE = 1024


class _Codec(NamedTuple):
    """How the values of a reduction travel as bytes."""

    encode: Callable[[Any], np.ndarray]
    decode: Callable[[Any], Any]


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), _BYTE)


def _bare(dtype: dtypes.DType, shape: Shape) -> _Codec:
    """For arrays that all ranks know the shape of, at a tenth of what a pickle costs."""
    return _Codec(lambda x: as_bytes(x.ravel()), lambda data: np.ndarray(shape, dtype, data))


_PICKLES = _Codec(_pickled, pickle.loads)


class _Tree:
    """Reducing values that Python combines, in the pairwise order."""

    def __init__(self, steps: Steps, combine: Callable[[Any, Any], Any], codec: _Codec) -> None:
        self._steps, self._combine = steps, partial(steps.locally, combine)
        self._encode, self._decode = codec

    def total(self, value: Any) -> Any:
        """The reduction, on rank 0."""
        rank, size = self._steps.rank, self._steps.size
        for distance in (1 << n for n in range((size - 1).bit_length())):
            sends = rank % (2 * distance) == distance
            for higher in self.shift(value, rank - distance if sends else None):
                value = self._combine(value, higher)
        return value

    def in_slices(self, value: np.ndarray) -> np.ndarray:
        """The reduction on all ranks, of which each makes one slice. For elementwise functions."""
        steps, flat = self._steps, value.reshape(-1)
        parts = steps.run(ALLTOALLV, flat, None, None, None, 0, 0).reshape(steps.size, -1)
        own = reductions.in_pairs(self._combine, list(parts))
        whole: np.ndarray = steps.run(ALLGATHERV, own, None, None, None, 0)
        return whole.reshape(value.shape)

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
        data = _NO_BYTES if destination is None else self._steps.locally(self._encode, value)
        counts = [0] * self._steps.size
        counts[destination or 0] = len(data)
        got = self._steps.run(ALLTOALLV, data, None, None, None, 0, 0, None, counts)
        return [self._steps.locally(self._decode, got)] if len(got) else []

    def share(self, value: Any) -> Any:
        """Rank 0's `value`."""
        data = _NO_BYTES if self._steps.rank else self._steps.locally(self._encode, value)
        return self._decode(self._steps.run(BROADCAST_OBJECT, data, None, None, 0, 0))

    def deal(self, values: Any) -> Any:
        """Item r of rank 0's `values`."""
        pickles = [] if self._steps.rank else [self._steps.locally(_pickled, v) for v in values]
        data, counts = np.concatenate([_NO_BYTES, *pickles]), list(map(len, pickles)) or None
        return pickle.loads(self._steps.run(SCATTERV, data, None, None, 0, 0, None, None, counts))

    def copy(self, value: Any) -> Any:
        return self._steps.locally(lambda: self._decode(self._encode(value).copy()))


def _title(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def reduce_objects(engine: Runner, value: Any, op: Any) -> Any:
    with Steps(engine, "allreduce_object") as steps:
        if not reductions.is_function(op):
            op = steps.locally(lambda: numbers.on_objects(reductions.name_of(op)))
        engine.run(_meeting(steps.name, _title(op)))
        tree = _Tree(steps, op, _PICKLES)
        # An odd rank only sends, and so `op` never sees its value.
        return tree.share(tree.total(value if steps.rank & 1 else tree.copy(value)))


@lru_cache(maxsize=256)
def _meeting(*fields: Any) -> Meeting:
    return Meeting(Request(*fields))


def needs_python(given: Arguments) -> bool:
    """Whether it is a reduction for which no backend has a kernel."""
    is_extended = isinstance(given.x, _NUMPYS) and given.x.dtype.char in "gG"
    return given.collective.reduces and (
        reductions.is_function(given.op) or (is_extended and bool(dtypes.EXTENDED))
    )


class _Reduction(NamedTuple):
    """What a rank's checked arguments come to, whatever their values."""

    meeting: Meeting
    named: str | None
    """The reduction, unless it is a function of the caller's."""
    codec: _Codec


_MOST_CHECKED = 256
_checked: dict[Any, _Reduction] = {}


def reduce_in_python(engine: Runner, given: Arguments) -> Any:
    """Any reducing collective, with a function of the caller's or on long doubles."""
    collective, x, out, function = given[:4]
    with Steps(engine, collective.name) as steps:
        rank, size, key = steps.rank, steps.size, _key_if_plain(given, steps.size)
        if (known := _checked.get(key)) is None:
            operands, known, value = steps.locally(_check, given, rank, size)
            source, target, is_number = (
                operands.source,
                operands.target,
                operands.number is not None,
            )
            if key is not None:
                if len(_checked) >= _MOST_CHECKED:
                    _checked.clear()
                _checked[key] = known
        else:
            source, target, is_number = Operand(x), None if out is None else Operand(out), False
            # The caller's function may write to its operands, and a scan may return one.
            is_safe = type(function) is np.ufunc and collective.prefix is None and x.flags.carray
            value = x if is_safe else steps.locally(x.copy)
        (meeting, named, codec), request = known, known.meeting.request
        engine.run(meeting)
        if not is_number:
            function = partial(_combine, named) if named else function
            function = partial(_keeping_dtype, function, value.dtype)
        tree = _Tree(steps, function, codec)
        if collective is ALLREDUCE and not is_number and _is_worth_slicing(steps, given.op, value):
            value = tree.in_slices(value)
        elif collective.prefix is None:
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
            engine.run(_meeting(BARRIER.name, steps.name))
    if not (operand_count := len(collective.sources(rank, size, rank))):
        value = _identity(named or given.op, source, is_number)
    if value is None or (collective.to_root and rank != request.root):
        return None
    if is_number and target is None:
        return value
    value = np.array(value, order="C", copy=None)
    if named and operand_count > 1:
        with numerics.standard_arithmetic():
            numerics.finish(flat := value.reshape(-1), named, operand_count, flat)
    if named:
        dtypes.clear_padding(value)
    return delivered(value, source, target, out)


def _is_worth_slicing(steps: Steps, op: Any, value: np.ndarray) -> bool:
    """Collective, as functions of one name may differ in kind."""
    is_elementwise = (
        op.signature is None if type(op) is np.ufunc else not reductions.is_function(op)
    )
    is_long = value.size >= _LEAST_SLICE * steps.size
    return is_long and bool(steps.run(ALLREDUCE, int(is_elementwise), None, "min"))


def _key_if_plain(given: Arguments, size: int) -> tuple[Any, ...] | None:
    """All that the check depends on, where that is quick to tell."""
    collective, x, out, op, root = given[:5]
    if type(x) is not np.ndarray or x.dtype.isbuiltin != 1 or collective.splits:
        return None
    if out is not None:
        is_alike = type(out) is np.ndarray and out.dtype is x.dtype and out.shape == x.shape
        if not (is_alike and out.flags.carray):
            return None
    if not reductions.is_function(op) or (root is not None and type(root) is not int):
        return None
    return collective, _title(op), x.dtype, x.shape, root, size


def _check(given: Arguments, rank: int, size: int) -> tuple[Operands, _Reduction, Any]:
    given, is_function = given.by_value(), reductions.is_function(given.op)
    requests.check_options(given, size)
    operands = Operands(given._replace(op="max") if is_function else given, rank, size)
    source, title = operands.source, _title(given.op) if is_function else None
    example = source and (source.data.shape, source.data.dtype, source.form)
    request = requests.check(given, example, operands.device, rank, size, title)
    assert source is not None
    value, shape = np.array(on_host(source), order="C"), list(source.data.shape)
    if request.axis is not None:
        shape[request.axis] = (
            request.counts[rank] if request.counts else shape[request.axis] // size
        )
    check_out(operands.target, value.dtype, tuple(shape))
    is_bare = value.nbytes and value.dtype.names is None and operands.number is None
    codec = _bare(value.dtype, value.shape) if is_bare else _PICKLES
    if operands.number is not None:  # They meet as Python's own do, whatever their type.
        request, value = request._replace(dtype=None, device=None), given.x
    named = None if is_function else request.reduction
    return operands, _Reduction(_meeting(*request), named, codec), value


def _combine(reduction: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    with numerics.standard_arithmetic():
        return numerics.combine(left, right, reduction)


def _keeping_dtype(function: Any, dtype: dtypes.DType, left: np.ndarray, right: np.ndarray) -> Any:
    result = np.asarray(function(left, right))
    if result.shape != left.shape:
        raise ValueError(f"op gave shape {result.shape} for operands of shape {left.shape}")
    if result.dtype is dtype:
        return result
    if not np.can_cast(result.dtype, dtype, "same_kind"):
        raise TypeError(f"op gave {result.dtype} for operands of {dtype}; convert x first")
    return result.astype(dtype, copy=False)


def _identity(op: Any, source: Operand, is_number: bool) -> Any:
    shape, dtype = source.data.shape, dtypes.native(source.data.dtype)
    value = reductions.identity(op, dtype) if type(op) is str else getattr(op, "identity", None)
    if value is None or is_number:
        return value
    return np.full(shape, np.array(value).astype(dtype))
