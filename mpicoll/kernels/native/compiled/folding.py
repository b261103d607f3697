"""Reducing one piece from each rank, in the pairwise order."""

from ..records import TILE_BYTES, Host
from ..schedules import Plan
from .language import compiled
from .machine import copy, load, store, stream, swap_float_mode
from .vectors import apply


@compiled
def deliver(target: int, source: int, nbytes: int, streamed: bool) -> None:
    if target == source:
        return
    if streamed:
        stream(target, source, nbytes)
    else:
        copy(target, source, nbytes)


@compiled
def _fold_tile(host: Host, plan: Plan, start: int, count: int, target: int, second: int) -> None:
    # The stack holds one finished subtree for each set bit of the number of ranks seen so far.
    depth = 0
    for rank in range(plan.operands):
        value = load(host.sources, rank) + start
        if plan.widen != 0:
            tile = host.tiles + depth * 2 * TILE_BYTES
            apply(plan.widen, value, 0, tile, tile, count, 0)
            value = tile
        is_last = rank == plan.operands - 1
        carries = rank
        while depth > 0 and (is_last or carries & 1):
            depth -= 1
            carries >>= 1
            left, tile = load(host.stack, depth), host.tiles + depth * 2 * TILE_BYTES
            if not is_last or depth > 0:
                apply(plan.inner, left, value, tile, tile, count, 0)
            elif plan.narrow == 0:
                apply(plan.last, left, value, target, second, count, plan.operands)
            else:
                apply(plan.last, left, value, tile, tile, count, plan.operands)
                apply(plan.narrow, tile, 0, target, second, count, 0)
            value = tile
        store(host.stack, depth, value)
        depth += 1


@compiled
def fold(host: Host, plan: Plan, nbytes: int, target: int, second: int) -> None:
    """Reduce the pieces at `host.sources` into both targets, either of which may be one of them."""
    mode = swap_float_mode(0)
    if plan.operands == 1:
        deliver(target, load(host.sources, 0), nbytes, False)
    elif plan.operands == 2:
        left, right = load(host.sources, 0), load(host.sources, 1)
        apply(plan.pair, left, right, target, second, nbytes >> plan.shift, 2)
    else:
        start = 0
        while start < nbytes:
            count = min(nbytes - start, TILE_BYTES) >> plan.shift
            _fold_tile(host, plan, start, count, target + start, second + start)
            start += TILE_BYTES
    if mode != 0:
        swap_float_mode(mode)
