"""Giving a backend the flat, contiguous arrays it is promised, whatever the caller's layout."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np

from ..arrays import CPU
from ..arrays.memory import HOST
from ..backend import Backend, Call, Memory
from ..collectives import Shape
from ..dtypes import DType, has_gaps
from ..kernels.routing import NO_AXIS, runs_in_place
from .routed import RoutedCall, flat_call

_TILE_BYTES = 1 << 20
"""Small enough for the temporaries to stay in the cache."""
_DEVICE_TILE_BYTES = 64 << 20

Kernel = Callable[[Call, Any, Any], bool]
"""Runs a call on flat arrays. False: the ranks disagree, and nothing was written."""


def run(
    plan: RoutedCall,
    backend: Backend,
    memory: Memory,
    kernel: Kernel,
    x: Any,
    out: Any,
) -> bool:
    """Run `plan` from `x` into `out`, either of which may be None."""
    call, routing, target = plan.call, plan.routing, out
    if x is not None and not _is_plain(x, call):
        x = pack(memory, [x], call.dtype).reshape(x.shape)
    if out is not None and (has_gaps(call.dtype) or not _is_plain(out, call)):
        target = memory.empty(out.shape, call.dtype)
    elif x is not None and out is not None and (offset := memory.overlap(x, out)) is not None:
        in_place = runs_in_place(routing, plan.parts, call.dtype.itemsize, offset)
        if not (in_place and backend.in_place):
            x = pack(memory, [x], call.dtype).reshape(x.shape)
    if routing.split > 0 or routing.join > 0:
        agreed = _run_regrouped(plan, memory, kernel, x, target)
    else:
        agreed = kernel(call, _flat(x), _flat(target))
    if agreed and plan.identity is not None:
        memory.copy(out, np.broadcast_to(plan.identity, out.shape))
    elif agreed and target is not out:
        memory.copy(out, target)
    return agreed


def pack(memory: Memory, arrays: Sequence[Any], dtype: DType) -> Any:
    """A new flat array with the elements of each of `arrays` in turn."""
    flat, start = memory.empty((sum([each.size for each in arrays]),), dtype), 0
    for each in arrays:
        memory.copy(flat[start : (start := start + each.size)].reshape(each.shape), each)
    return flat


def unpack(memory: Memory, flat: Any, arrays: Sequence[Any]) -> None:
    """The reverse of `pack`."""
    start = 0
    for each in arrays:
        memory.copy(each, flat[start : (start := start + each.size)].reshape(each.shape))


def blocks(array: Any, axis: int, size: int, lengths: Sequence[int] | None) -> list[Any]:
    """Views that have each rank's block along `axis` in turn. Equal blocks need only one."""
    if axis == NO_AXIS:
        return [array.reshape(1, *array.shape)]
    if lengths is None:
        shape = array.shape
        cut = array.reshape(*shape[:axis], size, shape[axis] // size, *shape[axis + 1 :])
        return [cut.transpose(axis, *range(axis), *range(axis + 1, len(shape) + 1))]
    before, ends = (slice(None),) * axis, accumulate(lengths)
    return [array[*before, end - n : end] for end, n in zip(ends, lengths, strict=True)]


def pack_blocks(axis: int, uneven: bool, x: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A `PreparedCall.pack`."""
    pieces = blocks(x, axis, len(counts), counts.tolist() if uneven else None)
    return pack(HOST, pieces, x.dtype) if uneven else pieces[0].copy()


def unpack_blocks(axis: int, uneven: bool, flat: Any, out: np.ndarray, rows: np.ndarray) -> None:
    """A `PreparedCall.unpack`."""
    unpack(HOST, flat.ravel(), blocks(out, axis, len(rows), rows.tolist() if uneven else None))


def longest_tile(size: int, dtype: DType, device: str | None, chunk: Callable[[int], int]) -> int:
    """The most bytes of an even call's block that are regrouped at once."""
    nbytes = chunk(_TILE_BYTES if device == CPU else _DEVICE_TILE_BYTES)
    return max(1, nbytes // (size * max(1, dtype.itemsize))) * dtype.itemsize


def _is_plain(array: Any, call: Call) -> bool:
    return bool(array.flags.c_contiguous and array.dtype == call.dtype)


def _flat(array: Any) -> Any:
    return array if array is None or array.ndim == 1 else array.reshape(-1)


def _tiles(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    cuts = []
    for length in reversed(shape):
        cuts.append([slice(start, start + most) for start in range(0, length, most)])
        most = max(1, most // length)
    return product([slice(None)], *reversed(cuts))


def _run_regrouped(plan: RoutedCall, memory: Memory, kernel: Kernel, x: Any, out: Any) -> bool:
    """Blocks along a later axis are interleaved. Equal ones are regrouped a tile at a time."""
    call, routing = plan.call, plan.routing
    counts, rows = (plan.counts, plan.rows) if routing.uneven else (None, None)
    sources = [] if x is None else blocks(x, routing.split, routing.size, counts)
    places = [] if out is None else blocks(out, routing.join, routing.size, rows)

    def step(call: Call, sources: list[Any], places: list[Any]) -> bool:
        sent = received = None
        if sources:
            is_flat = routing.split <= 0 and call is plan.call
            sent = _flat(x) if is_flat else pack(memory, sources, call.dtype)
        if places and routing.join <= 0 and call is plan.call:
            return kernel(call, sent, _flat(out))
        if places:
            received = memory.empty((sum(each.size for each in places),), call.dtype)
        if agreed := kernel(call, sent, received):
            unpack(memory, received, places)
        return agreed

    if not 0 < routing.longest < call.block * call.dtype.itemsize:
        return step(call, sources, places)
    for where in _tiles((sources or places)[0].shape[1:], routing.longest // call.dtype.itemsize):
        tiles = [[each[where] for each in side] for side in (sources, places)]
        tile = (tiles[0] or tiles[1])[0]
        if (block := tile.size // tile.shape[0]) not in plan.tiles:
            plan.tiles[block] = flat_call(
                *(call.collective, call.dtype, call.reduction, call.root),
                *(routing.rank, routing.size, block, call.signature),
            )
        if not step(plan.tiles[block], *tiles):
            return False
    return True
