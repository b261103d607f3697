"""allreduce_many: many arrays reduced as a few."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import arrays, dtypes
from ..arrays import CPU, Operand
from ..collectives import ALLREDUCE
from .engine import Engine
from .requests import Options, Request

NAME = "allreduce_many"
_BUCKET_BYTES = 4 << 20
_LARGEST_FUSED_BYTES = 256 << 10


def allreduce_many(engine: Engine, xs: Any, op: Any, out: Any) -> list[Any]:
    try:
        sources, targets, reduction = _check(xs, op, out)
    except Exception as error:
        engine.reject(NAME, error)
    described = tuple(
        (dtypes.encode(dtypes.native(each.data.dtype)), each.data.shape, each.device)
        for each in sources
    )
    engine.meet(Request(NAME, reduction, arrays=described), type(None))
    results: list[Any] = [None] * len(sources)
    for bucket in _buckets(sources):
        if len(bucket) == 1:
            (i,) = bucket
            place = None if out is None else out[i]
            results[i] = engine.collective(ALLREDUCE, xs[i], place, Options(reduction))
            continue
        fused = np.concatenate([sources[i].data for i in bucket], axis=None)
        engine.collective(ALLREDUCE, fused, fused, Options(reduction))
        start = 0
        for i in bucket:
            source = sources[i]
            part = fused[start : start + source.data.size].reshape(source.data.shape)
            start += part.size
            if targets is None:
                results[i] = arrays.present(part, source, source.form)
            else:
                np.copyto(targets[i].data, part)
                results[i] = out[i]
    return results


def _check(xs: Any, op: Any, out: Any) -> tuple[list[Operand], list[Operand] | None, str]:
    if not isinstance(xs, list | tuple):
        raise TypeError(f"xs must be a list of arrays, got {type(xs).__name__}")
    sources = [arrays.adopt(x, f"xs[{i}]") for i, x in enumerate(xs)]
    reduction = dtypes.name_reduction(op)
    for dtype in {source.data.dtype for source in sources}:
        dtypes.check_reduction(op, dtypes.native(dtype))
    if out is None:
        return sources, None, reduction
    if not isinstance(out, list | tuple):
        raise TypeError(f"out must be a list of arrays, got {type(out).__name__}")
    if len(out) != len(xs):
        raise ValueError(f"out has {len(out)} arrays, but xs has {len(xs)}")
    targets = [arrays.adopt_out(each) for each in out]
    for i, (source, target) in enumerate(zip(sources, targets, strict=True)):
        x, place = source.data, target.data
        if dtypes.native(place.dtype) != dtypes.native(x.dtype):
            raise TypeError(f"out[{i}] has dtype {place.dtype}, but xs[{i}] has {x.dtype}")
        if (place.shape, target.device) != (x.shape, source.device):
            raise ValueError(
                f"out[{i}] is {place.shape} on {target.device}, "
                f"but xs[{i}] is {x.shape} on {source.device}"
            )
    return sources, targets, reduction


def _buckets(sources: list[Operand]) -> Iterator[list[int]]:
    """The indices of arrays to reduce together. Large arrays go alone, to save the copy."""
    filling: dict[dtypes.DType, tuple[list[int], int]] = {}
    for i, source in enumerate(sources):
        nbytes, dtype = source.data.nbytes, dtypes.native(source.data.dtype)
        if nbytes > _LARGEST_FUSED_BYTES or source.device != CPU:
            yield [i]
            continue
        bucket, filled = filling.pop(dtype, ([], 0))
        bucket.append(i)
        if filled + nbytes >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[dtype] = bucket, filled + nbytes
    yield from (bucket for bucket, _ in filling.values())
