"""Reductions that Python computes: by a function, of objects, or of long doubles."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes, reductions
from ..arrays import Operand
from ..collectives import ALLREDUCE, BARRIER
from ..kernels.prepared import MOST_AXES
from ..kernels.reference import numerics
from . import numbers, requests
from .arguments import Arguments, Operands, check_out
from .composites import Runner, Steps, delivered, on_host
from .requests import Meeting, Request
from .rounds import MOST_AT_ONCE, PICKLES, Codec, Rounds, bare, reduce_pickled, reduce_short

_NUMPYS = np.ndarray, np.generic
_LEAST_SLICE = 1024


def _title(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def reduce_objects(engine: Runner, value: Any, op: Any) -> Any:
    with Steps(engine, "allreduce_object") as steps:
        if not reductions.is_function(op):
            op = steps.locally(lambda: numbers.on_objects(reductions.name_of(op)))
        engine.run(_meeting(steps.name, _title(op)))
        return reduce_pickled(steps, op, value)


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
    codec: Codec
    is_short: bool
    """Whether it is for `reduce_short`."""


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
        elif type(x) is not np.ndarray:
            engine.run(known.meeting)
            return reduce_pickled(steps, function, x)
        elif known.is_short and collective is ALLREDUCE:
            engine.run(known.meeting)
            return reduce_short(steps, partial(_keeping_dtype, function, x.dtype), x, out)
        else:
            source, target, is_number = Operand(x), None if out is None else Operand(out), False
            # The caller's function may write to its operands, and a scan may return one.
            is_safe = type(function) is np.ufunc and collective.prefix is None and x.flags.carray
            value = x if is_safe else steps.locally(x.copy)
        (meeting, named, codec, is_short), request = known, known.meeting.request
        engine.run(meeting)
        if not is_number:
            function = partial(_combine, named) if named else function
            function = partial(_keeping_dtype, function, value.dtype)
        rounds = Rounds(steps, function, codec)
        if is_short:
            value = reduce_short(steps, function, value)
        elif collective is ALLREDUCE and is_number:
            value = reduce_pickled(steps, function, value)
        elif collective is ALLREDUCE and _is_worth_slicing(steps, given.op, value):
            value = rounds.in_slices(value)
        elif collective.prefix is None:
            value = rounds.total(value)
            if collective.splits:
                cuts = np.cumsum(request.counts)[:-1] if request.counts else size
                value = rounds.deal(None if rank else np.split(value, cuts, request.axis or 0))
            else:
                value = rounds.share(value)
        else:
            value = rounds.prefix(value)
            if not collective.prefix:
                value = [*rounds.shift(value, rank + 1 if rank + 1 < size else None), None][0]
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
    if type(x) in (int, float) and collective is ALLREDUCE and out is None:
        return _title(op), size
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
    codec = bare(value.dtype, value.shape) if is_bare else PICKLES
    if operands.number is not None:  # They meet as Python's own do, whatever their type.
        request, value = request._replace(dtype=None, device=None), given.x
    named = None if is_function else request.reduction
    is_whole = bool(is_bare) and given.collective.prefix is None and not given.collective.splits
    is_short = is_whole and value.nbytes * size <= MOST_AT_ONCE and value.ndim < MOST_AXES
    return operands, _Reduction(_meeting(*request), named, codec, is_short), value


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
