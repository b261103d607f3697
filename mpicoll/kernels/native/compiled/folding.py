"""Reducing one piece from each rank, in the pairwise order."""

from ..records import NOTE_BYTES, TILE_BYTES, Host
from ..schedules import Plan
from .language import compiled
from .machine import copy, load, store, stream, swap_float_mode
from .tree import report_of, verdict_of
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
def _fold_tile(
    host: Host,
    plan: Plan,
    operands: int,
    widen: int,
    ranks: int,
    start: int,
    count: int,
    target: int,
    second: int,
) -> None:
    """`ranks` is how many the result stands for, or 0 to leave it a partial one."""
    # The stack holds one finished subtree for each set bit of the number of ranks seen so far.
    depth = 0
    for rank in range(operands):
        value = load(host.sources, rank) + start
        if widen != 0:
            tile = host.tiles + depth * 2 * TILE_BYTES
            apply(widen, value, 0, tile, tile, count, 0)
            value = tile
        is_last = rank == operands - 1
        carries = rank
        while depth > 0 and (is_last or carries & 1):
            depth -= 1
            carries >>= 1
            left, tile = load(host.stack, depth), host.tiles + depth * 2 * TILE_BYTES
            if not is_last or depth > 0:
                apply(plan.inner, left, value, tile, tile, count, 0)
            elif ranks == 0:
                apply(plan.inner, left, value, target, second, count, 0)
            elif plan.narrow == 0:
                apply(plan.last, left, value, target, second, count, ranks)
            else:
                apply(plan.last, left, value, tile, tile, count, ranks)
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
            ranks, into = plan.operands, target + start
            _fold_tile(host, plan, ranks, plan.widen, ranks, start, count, into, second + start)
            start += TILE_BYTES
    if mode != 0:
        swap_float_mode(mode)


@compiled
def fold_subtree(host: Host, plan: Plan, x: int) -> None:
    """Reduce one tile: `x`, and the partial results that this rank's children have reported.

    That gives the data of its own report, or on rank 0 that of the verdict.
    """
    mode, count = swap_float_mode(0), plan.block >> plan.shift
    partial = report_of(host, host.rank) + NOTE_BYTES
    if plan.widen != 0:
        apply(plan.widen, x, 0, partial, partial, count, 0)
    else:
        copy(partial, x, plan.block)
    folded = 0
    while folded < host.child_count:
        siblings = min(host.child_count - folded, host.radix - 1)
        store(host.sources, 0, partial)
        for index in range(siblings):
            child = load(host.children, folded + index)
            store(host.sources, 1 + index, report_of(host, child) + NOTE_BYTES)
        folded += siblings
        is_whole = host.rank == 0 and folded == host.child_count
        target = verdict_of(host, 0) + NOTE_BYTES if is_whole else partial
        ranks = host.size if is_whole else 0
        _fold_tile(host, plan, 1 + siblings, 0, ranks, 0, count, target, target)
    if mode != 0:
        swap_float_mode(mode)
