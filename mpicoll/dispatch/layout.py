"""Giving a backend the flat, contiguous arrays it is promised, whatever the caller's layout."""

from collections.abc import Callable
from typing import Any

from ..arrays import CPU
from ..backend import Backend, Call, Memory
from ..kernels.channel import in_place_offset
from .plans import Plan, route

_TILE_BYTES = 1 << 20
"""Small enough for the temporaries to stay in the cache."""
_DEVICE_TILE_BYTES = 64 << 20

Kernel = Callable[[Call, Any, Any], bool]
"""Runs a call on flat arrays. False: the ranks disagree, and nothing was written."""


def run(
    plan: Plan,
    backend: Backend,
    memory: Memory,
    kernel: Kernel,
    x: Any,
    out: Any,
    chunk: Callable[[int], int],
) -> bool:
    """Run `plan` from `x` into `out`, either of which may be None."""
    call, target = plan.call, out
    if x is not None and not _is_plain(x, call):
        x = _copied(memory, x, call)
    if out is not None and not _is_plain(out, call):
        target = memory.empty(out.shape, call.dtype)
    elif x is not None and out is not None and (offset := memory.overlap(x, out)) is not None:
        if (
            backend.in_place
            and plan.outer == 1
            and offset == in_place_offset(call, backend.group.rank)
        ):
            pass
        elif x.size <= out.size:
            x = _copied(memory, x, call)
        else:
            target = memory.empty(out.shape, call.dtype)
    if plan.outer > 1:
        tile = chunk(_TILE_BYTES if plan.request.device == CPU else _DEVICE_TILE_BYTES)
        agreed = _run_in_tiles(plan, backend, memory, kernel, x, target, tile)
    else:
        agreed = kernel(call, _flat(x), _flat(target))
    if agreed and target is not out:
        memory.copy(out, target)
    return agreed


def _is_plain(array: Any, call: Call) -> bool:
    return bool(array.flags.c_contiguous and array.dtype == call.dtype)


def _flat(array: Any) -> Any:
    return array if array is None or array.ndim == 1 else array.reshape(-1)


def _copied(memory: Memory, array: Any, call: Call) -> Any:
    copy = memory.empty(array.shape, call.dtype)
    memory.copy(copy, array)
    return copy


def _run_in_tiles(
    plan: Plan, backend: Backend, memory: Memory, kernel: Kernel, x: Any, out: Any, tile: int
) -> bool:
    """Blocks along a later axis are interleaved: regroup them a bounded tile at a time."""
    call, rank, size = plan.call, backend.group.rank, backend.group.size
    collective, dtype = call.collective, call.dtype
    inner = call.block // plan.outer
    most = max(1, tile // (size * max(1, dtype.itemsize)))
    height, width = max(1, most // inner), min(inner, most)

    def by_rank(array: Any, whole: bool) -> Any:
        return array.reshape(plan.outer, size if whole else 1, inner).transpose(1, 0, 2)

    for top in range(0, plan.outer, height):
        for left in range(0, inner, width):
            where = (slice(None), slice(top, top + height), slice(left, left + width))
            block = min(height, plan.outer - top) * min(width, inner - left)
            if (part := plan.tiles.get(block)) is None:
                lengths = [block] * size
                part = plan.tiles[block] = route(
                    *(collective, dtype, call.reduction, call.root, rank),
                    *(lengths, lengths, block, call.signature),
                )
            source = (
                None if x is None else _copied(memory, by_rank(x, collective.splits)[where], call)
            )
            place = None if out is None else by_rank(out, collective.joins)[where]
            result = None if place is None else memory.empty(place.shape, dtype)
            if not kernel(part, _flat(source), _flat(result)):
                return False
            if place is not None:
                memory.copy(place, result)
    return True
