"""What a call costs each rank on a large host, counted from the real planner and layout."""

import ctypes

import numpy as np
import pytest

from mpicoll.backend import Call
from mpicoll.collectives import ALLREDUCE, BROADCAST
from mpicoll.kernels.native import geometry
from mpicoll.kernels.native.records import BOARD, HEADER_BYTES, NOTE_BYTES, PULLED, TILE_BYTES
from mpicoll.kernels.native.schedules import IN_SLICES, THROUGH_SLOTS, UP_THE_TREE, Plan
from mpicoll.kernels.native.segment import meeting_tree
from mpicoll.kernels.shm.planner import SegmentPlanner
from mpicoll.settings import Settings


def plan_of(collective, size, nbytes):
    whole, reduction = (slice(0, nbytes // 4),) * size, "sum" if collective.reduces else None
    call = Call(collective, np.dtype("f4"), reduction, 0, whole, whole, nbytes // 4, 0)
    words = SegmentPlanner(0, size, Settings(), is_crowded=False).plan(call)
    return Plan.from_buffer_copy(words.tobytes()[: ctypes.sizeof(Plan)])


@pytest.mark.parametrize(("size", "most"), [(17, 9), (64, 14), (256, 17), (999, 22), (1024, 22)])
def test_a_barrier_or_small_allreduce_polls_few_lines(size, most):
    tree = meeting_tree(size, None, is_crowded=False)
    polled = [len(tree.children(rank)) + (tree.parent(rank) is not None) for rank in range(size)]
    assert (max(polled), sum(polled)) == (most, 2 * (size - 1))
    assert {plan_of(ALLREDUCE, size, n).algorithm for n in (8, 1000, 4096)} == {UP_THE_TREE}


@pytest.mark.parametrize("size", [64, 100, 129, 256])
def test_a_large_allreduce_has_long_slices_and_publishes_each_once(size):
    plan = plan_of(ALLREDUCE, size, 64 << 20)
    assert (plan.algorithm, plan.via, plan.chunk) == (IN_SLICES, BOARD, 32 << 10)


@pytest.mark.parametrize("size", [3, 64, 1024])
def test_a_large_broadcast_goes_through_slots(size):
    plan, layout = plan_of(BROADCAST, size, 16 << 20), geometry.lay_out(size, Settings().chunk)
    assert plan.algorithm == THROUGH_SLOTS and layout.slots >= 8
    assert geometry.BOARDS + layout.slots * layout.slot_bytes <= layout.pipes
    assert bool(plan.methods & 1 << PULLED) == (size == 3)


@pytest.mark.parametrize("rank", range(9))
def test_what_different_ranks_poll_or_write_shares_no_pair_of_cache_lines(rank):
    places = [
        (geometry.DESERTER, geometry.BELL + 16),
        *((at := geometry.header_offset(rank, step), at + 64) for step in (0, 1)),
        (geometry.PROGRESS, geometry.PROGRESS + 8),
        (geometry.ROLL, geometry.ROLL + 8),
        (geometry.REPORT, geometry.REPORT + NOTE_BYTES + 2 * TILE_BYTES),
        (geometry.VERDICT, geometry.VERDICT + NOTE_BYTES + TILE_BYTES),
        (geometry.BOARDS, geometry.BOARDS + 1),
    ]
    pairs = [n for a, b in places for n in range(a // HEADER_BYTES, (b - 1) // HEADER_BYTES + 1)]
    assert len(pairs) == len(set(pairs))
    assert geometry.REPORT < 4096, "flags must lie in the page that their rank commits"
