"""allreduce_many: many arrays reduced as a few."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import arrays, dtypes
from ..arrays import CPU, Operand
from ..collectives import ALLREDUCE
from . import direct
from .buckets import NAME, Bucket, Schedule, overwritten
from .engine import Engine

_MOST_SCHEDULES = 64


class Many:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lists = engine.shortcuts.lists
        self._schedules: dict[tuple[Any, str], tuple[Schedule, object]] = {}

    def allreduce(self, xs: Any, op: Any, out: Any) -> list[Any]:
        if type(xs) in (list, tuple) and type(op) is str:
            sources = tuple(xs)
            key = self._lists.survey(sources, False)
            if (known := self._schedules.get((key, op))) is not None:
                if out is None:
                    return self._run_plain(known[0], sources, None)
                if (
                    type(out) in (list, tuple)
                    and self._lists.survey(each := tuple(out), True) == key
                ):
                    return self._run_plain(known[0], sources, each)
        return self._run_any(xs, op, out)

    def _run_plain(
        self, schedule: Schedule, xs: tuple[Any, ...], out: tuple[Any, ...] | None
    ) -> list[Any]:
        """For contiguous NumPy arrays, with no work in Python for each of them."""
        lists = self._lists
        self._engine.meet(schedule.request, type(None), schedule.signature)
        if out is None:
            out = tuple(map(np.empty, schedule.shapes, schedule.dtypes))
        elif len(schedule.buckets) + len(schedule.alone) > 1:
            spans = np.empty((2, 2, len(xs)), np.int64)
            lists.locate(xs, spans[0, 0])
            lists.locate(out, spans[1, 0])
            spans[:, 1] = spans[:, 0] + schedule.nbytes
            if endangered := set(overwritten(spans[0].T, spans[1].T)):
                xs = tuple(x.copy() if i in endangered else x for i, x in enumerate(xs))
        for bucket in schedule.buckets:
            lists.pack(fused := np.empty(bucket.length, bucket.dtype), xs, bucket.pieces)
            lists.unpack(self._reduce(schedule, fused, fused), out, bucket.pieces)
        for i in schedule.alone:
            self._reduce(schedule, xs[i], out[i])
        return list(out)

    def _run_any(self, xs: Any, op: Any, out: Any) -> list[Any]:
        try:
            sources, targets, reduction = _check(xs, op, out)
        except Exception as error:
            self._engine.reject(NAME, error)
        inputs = tuple(each.data for each in sources)
        places = None if targets is None else tuple(each.data for each in targets)
        key = self._lists.survey(inputs, False)
        if key and all(x.dtype.isnative for x in inputs):
            schedule = self._schedule((key, op), sources, reduction)
            is_plain = places is None or self._lists.survey(places, True) == key
        else:
            described = tuple((each.data.dtype, each.data.shape, each.device) for each in sources)
            schedule, is_plain = self._schedule((described, op), sources, reduction), False
        if is_plain:
            results = self._run_plain(schedule, inputs, places)
        else:
            results = self._run_strided(schedule, sources, targets)
        if out is not None:
            return list(out)
        return [arrays.present(y, x, x.form) for y, x in zip(results, sources, strict=True)]

    def _run_strided(
        self, schedule: Schedule, sources: list[Operand], targets: list[Operand] | None
    ) -> list[Any]:
        self._engine.meet(schedule.request, type(None), schedule.signature)
        xs = [each.data for each in sources]
        if targets is None:
            shapes = zip(sources, schedule.shapes, schedule.dtypes, strict=True)
            out = [each.memory.empty(shape, dtype) for each, shape, dtype in shapes]
        else:
            out = [each.data for each in targets]
            for i in overwritten(_spans(sources), _spans(targets)):
                memory = sources[i].memory
                xs[i] = memory.empty(schedule.shapes[i], schedule.dtypes[i])
                memory.copy(xs[i], sources[i].data)
        for bucket in schedule.buckets:
            if sources[bucket.indices[0]].device != CPU:
                memories = [
                    each[i].memory for each in (sources, targets or sources) for i in bucket.indices
                ]
                reduce = partial(self._reduce, schedule)
                self._engine.devices.reduce_fused(bucket, memories, xs, out, reduce)
                continue
            fused = np.concatenate([xs[i] for i in bucket.indices], axis=None, dtype=bucket.dtype)
            _spread(self._reduce(schedule, fused, fused), out, bucket)
        for i in schedule.alone:
            self._reduce(schedule, xs[i], out[i])
        return out

    def _reduce(self, schedule: Schedule, x: Any, out: Any) -> Any:
        return direct.run(self._engine, ALLREDUCE, x, out, schedule.reduction, 0, 0, None)

    def _schedule(self, key: tuple[Any, str], sources: list[Operand], reduction: str) -> Schedule:
        if key not in self._schedules:
            if len(self._schedules) >= _MOST_SCHEDULES:
                self._schedules.clear()
            # A survey goes by the addresses of the dtypes, so those have to stay alive.
            self._schedules[key] = Schedule(sources, reduction), [x.data.dtype for x in sources]
        return self._schedules[key][0]


def _spans(operands: list[Operand]) -> np.ndarray:
    return np.array([each.memory.bounds(each.data) for each in operands], np.int64).reshape(-1, 2)


def _spread(fused: np.ndarray, out: Sequence[np.ndarray], bucket: Bucket) -> None:
    start = 0
    for i in bucket.indices:
        stop = start + out[i].size
        out[i][...] = fused[start:stop].reshape(out[i].shape)
        start = stop


def _check(xs: Any, op: Any, out: Any) -> tuple[list[Operand], list[Operand] | None, str]:
    if not isinstance(xs, list | tuple):
        raise TypeError(f"xs must be a list of arrays, got {type(xs).__name__}")
    sources = [arrays.adopt(x, f"xs[{i}]") for i, x in enumerate(xs)]
    _check_one_device(sources)
    reduction = dtypes.name_reduction(op)
    for dtype in {source.data.dtype for source in sources}:
        dtypes.check_reduction(op, dtypes.native(dtype))
    if out is None:
        return sources, None, reduction
    if not isinstance(out, list | tuple):
        raise TypeError(f"out must be a list of arrays, got {type(out).__name__}")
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
