"""allreduce_many: many arrays reduced as a few."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import lru_cache
from types import NoneType
from typing import Any

import numpy as np

from .. import arrays, dtypes, reductions
from ..arrays import CPU, Operand
from ..collectives import ALLREDUCE
from ..errors import MpicollError
from . import layout
from .buckets import NAME, Grouping, overwritten
from .composites import Steps
from .engine import Engine
from .requests import Meeting, Request

_MOST_GROUPINGS = 64
_STEP = ALLREDUCE.step_of(NAME)
_NUMBERS = {bool, int, float, complex, *(dtype.type for dtype in dtypes.REDUCIBLE)}
Run = Callable[..., Any]


class Fusion:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._lists = engine, engine.channel.lists
        self._groupings: dict[tuple[Any, str], Grouping] = {}

    def allreduce(self, xs: Any, op: Any, out: Any, keys: Any) -> Any:
        """Takes what `unpacked` gives."""
        if keys is not None:
            order, meeting = _meeting_on(tuple(map(repr, keys)))
            xs, out = (tuple(v[i] for i in order) if type(v) is tuple else v for v in (xs, out))
            with Steps(self._engine, NAME):
                self._engine.run(meeting)
                found = dict(zip(order, self.allreduce(xs, op, out, None), strict=True))
            return {key: found[i] for i, key in enumerate(keys)}
        if known := self.run_known(self._engine.run, xs, op, out):
            return known
        reduction: str
        try:
            if singles := _plain_singles(xs, op, out):
                targets, reduction = None, reductions.name_of(op)
            else:
                sources, targets, reduction = _check(xs, op, out)
                singles = _singles(op, sources)
            if not singles:
                inputs = tuple(each.data for each in sources)
                places = None if targets is None else tuple(each.data for each in targets)
                key = self._survey(inputs, places) if all(x.dtype.isnative for x in inputs) else 0
                grouping = self._grouping(key, sources, reduction)
        except Exception as error:
            self._engine.reject(NAME, error)
        if singles:
            return self._run_singles(singles, xs, op, out, targets, reduction)
        if key:
            results = self._meet(self._engine.run, grouping, self._run_plain, inputs, places)
        else:
            results = self._meet(self._engine.run, grouping, self._run_any, sources, targets)
        if out is not None:
            return list(out)
        return [arrays.present(y, x, x.form) for y, x in zip(results, sources, strict=True)]

    def _grouping(self, key: int, sources: list[Operand], reduction: str) -> Grouping:
        kind = key or tuple((each.data.dtype, each.data.shape, each.device) for each in sources)
        if (kind, reduction) not in self._groupings:
            if len(self._groupings) >= _MOST_GROUPINGS:
                self._groupings.clear()
            self._groupings[kind, reduction] = Grouping(sources, reduction)
        return self._groupings[kind, reduction]

    def _run_singles(
        self, singles: list[int], xs: Any, op: Any, out: Any, targets: Any, reduction: str
    ) -> list[Any]:
        """Reduce these items one by one, and fuse the others."""
        run, results = self._engine.run, list(xs)
        with Steps(self._engine, NAME):
            run(_meeting_for(len(xs), tuple(singles), reduction))
            found = {i: run(_STEP, xs[i], None, op) for i in singles}
            if len(singles) < len(xs):
                # It keeps the indices of the others.
                gap = np.empty(0, np.float32 if reduction == "avg" else np.uint8)
                rest = (
                    v and tuple(gap if i in found else x for i, x in enumerate(v))
                    for v in (xs, out)
                )
                results = self.allreduce(next(rest), op, next(rest), None)
        for i, result in found.items():
            results[i] = result
            if targets:
                targets[i].memory.copy(targets[i].data, arrays.adopt(result).data)
        return results if out is None else list(out)

    def run_known(self, run: Run, xs: Any, op: Any, out: Any) -> list[Any] | None:
        """For arrays or tensors like an earlier call's. None, with nothing done, for others."""
        if type(xs) is not tuple or type(op) is not str or not xs:
            return None
        inputs, places = xs, out
        if (adapter := arrays.adapters.get(type(xs[0]))) is not None:
            kinds = {*map(type, xs), *map(type, out if type(out) is tuple else ())}
            if adapter.will_write is None or len(kinds) > 1 or type(out) not in (tuple, NoneType):
                return None
            try:
                inputs = tuple(map(adapter.view, xs))
                places = inputs if out is xs else out and tuple(map(adapter.view, out))
            except Exception:
                return None
        if (grouping := self._groupings.get((self._survey(inputs, places), op))) is None:
            return None
        results = self._meet(run, grouping, self._run_plain, inputs, places)
        if adapter is None or adapter.will_write is None:
            return results
        if out is None:
            return list(map(adapter.wrap, results)) if adapter.wrap else results
        for each in out:
            adapter.will_write(each)
        return list(out)

    def _survey(self, xs: tuple[Any, ...], out: Any) -> int:
        """A hash of the dtypes and shapes if compiled code can take these arrays, or else 0."""
        if self._lists is None or not (out is None or type(out) is tuple):
            return 0
        key = self._lists.survey(xs, False)
        return key if out is None or self._lists.survey(out, True) == key else 0

    def _meet(self, run: Run, grouping: Grouping, steps: Any, xs: Any, out: Any) -> list[Any]:
        """An error after the meeting breaks the ring, as the others may wait in a later step."""
        has_met = False
        try:
            has_met = run(grouping.meeting) is None
            results: list[Any] = steps(run, grouping, xs, out)
        except BaseException as error:
            if has_met or not isinstance(error, MpicollError):
                self._engine.ring.give_up(error)
            raise
        return results

    def _run_plain(self, run: Run, grouping: Grouping, xs: tuple[Any, ...], out: Any) -> list[Any]:
        """For contiguous NumPy arrays, with no work in Python for each of them."""
        lists: Any = self._lists
        if out is None:
            out = tuple(map(np.empty, grouping.shapes, grouping.dtypes))
        elif len(grouping.buckets) + len(grouping.alone) > 1:
            spans = np.empty((2, 2, len(xs)), np.int64)
            lists.locate(xs, spans[0, 0])
            lists.locate(out, spans[1, 0])
            spans[:, 1] = spans[:, 0] + grouping.nbytes
            if endangered := set(overwritten(spans[0].T, spans[1].T)):
                xs = tuple(x.copy() if i in endangered else x for i, x in enumerate(xs))
        for bucket in grouping.buckets:
            lists.pack(fused := np.empty(bucket.length, bucket.dtype), xs, bucket.pieces)
            lists.unpack(run(_STEP, fused, fused, grouping.reduction), out, bucket.pieces)
        for i in grouping.alone:
            run(_STEP, xs[i], out[i], grouping.reduction)
        return list(out)

    def _run_any(
        self, run: Run, grouping: Grouping, sources: list[Operand], targets: list[Operand] | None
    ) -> list[Any]:
        engine, xs = self._engine, [each.data for each in sources]
        if targets is None:
            shapes = zip(sources, grouping.shapes, grouping.dtypes, strict=True)
            out = [each.memory.empty(shape, dtype) for each, shape, dtype in shapes]
        else:
            out = [each.data for each in targets]
            for i in overwritten(_spans(sources), _spans(targets)):
                copy = layout.pack(sources[i].memory, [xs[i]], grouping.dtypes[i])
                xs[i] = copy.reshape(grouping.shapes[i])
        for indices, dtype, *_ in grouping.buckets:
            memories = [each[i].memory for each in (sources, targets or sources) for i in indices]
            on_host = sources[indices[0]].device == CPU
            with nullcontext() if on_host else engine.devices.joined(memories):
                fused = layout.pack(memories[0], [xs[i] for i in indices], dtype)
                run(_STEP, fused, fused, grouping.reduction)
                layout.unpack(memories[0], fused, [out[i] for i in indices])
        for i in grouping.alone:
            run(_STEP, xs[i], out[i], grouping.reduction)
        return out


@lru_cache(maxsize=_MOST_GROUPINGS)
def _meeting_on(keys: tuple[str, ...]) -> tuple[list[int], Meeting]:
    """From the reprs of a dict's keys: the order of its items, and the step that checks it."""
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return order, Meeting(Request(f"{NAME} of keys [{', '.join(sorted(keys))}]"))


@lru_cache(maxsize=_MOST_GROUPINGS)
def _meeting_for(count: int, singles: tuple[int, ...], reduction: str) -> Meeting:
    return Meeting(Request(f"{NAME} of {count}, with {list(singles)} apart", reduction))


def unpacked(xs: Any, out: Any) -> tuple[Any, Any, list[Any] | None]:
    """The arrays of `xs` and `out` as tuples, and a dict's keys. Bad ones stay as they are."""
    if type(xs) is list and (out is None or type(out) is list):
        inputs = tuple(xs)
        return inputs, inputs if out is xs else None if out is None else tuple(out), None
    if type(xs) is dict and (out is None or out is xs):
        inputs = tuple(xs.values())
        return inputs, None if out is None else inputs, list(xs)
    keys = list(xs) if isinstance(xs, Mapping) else None

    def as_tuple(values: Any) -> Any:
        if isinstance(values, Mapping):
            fits = keys is not None and values.keys() == xs.keys()
            return tuple(map(values.get, keys or ())) if fits else values
        is_one = hasattr(values, "shape") or isinstance(values, str | bytes)
        return tuple(values) if isinstance(values, Iterable) and not is_one else values

    inputs = as_tuple(xs)
    return inputs, inputs if out is xs else as_tuple(out), keys


def _singles(op: Any, sources: list[Operand]) -> list[int]:
    """Those that Python combines, or that on some rank may be a number that only Python holds."""
    return [
        i
        for i, each in enumerate(sources)
        if reductions.is_function(op)
        or (each.device == CPU and (each.data.shape == () or each.data.dtype in dtypes.EXTENDED))
    ]


def _plain_singles(xs: Any, op: Any, out: Any) -> list[int]:
    """`_singles` for numbers beside NumPy arrays, which their own steps can check. Else none."""
    if out is not None or type(op) is not str or type(xs) is not tuple:
        return []
    singles = []
    for i, x in enumerate(xs):
        if type(x) in _NUMBERS:
            singles.append(i)
        elif type(x) is not np.ndarray or not x.ndim or x.dtype in dtypes.EXTENDED:
            return []
    return singles


def _spans(operands: list[Operand]) -> np.ndarray:
    return np.array([each.memory.bounds(each.data) for each in operands], np.int64).reshape(-1, 2)


def _check(xs: Any, op: Any, out: Any) -> tuple[list[Operand], list[Operand] | None, str]:
    if not isinstance(xs, list | tuple):
        raise TypeError(f"xs must be a list of arrays, got {type(xs).__name__}")
    # A number's own step checks it.
    apart = {i for i, x in enumerate(xs) if out is None and type(x) in _NUMBERS}
    sources = [arrays.adopt(0 if i in apart else x, f"xs[{i}]") for i, x in enumerate(xs)]
    _check_one_device(sources)
    for i, source in enumerate(sources):
        arrays.check_arithmetic(source, f"xs[{i}]")
    reduction = "a function" if reductions.is_function(op) else reductions.name_of(op)
    kinds = {source.data.dtype for i, source in enumerate(sources) if i not in apart}
    for dtype in () if reductions.is_function(op) else kinds:
        dtypes.check_reduction(reduction, dtypes.native(dtype))
    if out is None:
        return sources, None, reduction
    if not isinstance(out, list | tuple):
        raise TypeError(f"out must have an array for each of xs, got {type(out).__name__}")
    if len(out) != len(xs):
        raise ValueError(f"out has {len(out)} arrays, but xs has {len(xs)}")
    pairs = zip(xs, out, sources, strict=True)
    targets = [arrays.adopt_out(y, source if y is x else None) for x, y, source in pairs]
    for i, (source, target) in enumerate(zip(sources, targets, strict=True)):
        x, place = source.data, target.data
        if dtypes.native(place.dtype) != dtypes.native(x.dtype):
            raise TypeError(f"out[{i}] has dtype {place.dtype}, but xs[{i}] has {x.dtype}")
        if (place.shape, target.device) != (x.shape, source.device):
            raise ValueError(
                f"out[{i}] is {place.shape} on {target.device}, "
                f"but xs[{i}] is {x.shape} on {source.device}"
            )
    _check_one_device([*sources, *targets])
    return sources, targets, reduction


def _check_one_device(operands: list[Operand]) -> None:
    places = {f"{each.device}:{each.memory.ordinal}" for each in operands if each.device != CPU}
    if len(places) > 1:
        raise ValueError(f"the arrays are on {' and '.join(sorted(places))}; expected one device")
