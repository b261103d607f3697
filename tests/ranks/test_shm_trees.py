"""The forms that shm takes on many ranks, forced on a few."""

import ctypes
import mmap

import numpy as np
import pytest

import mpicoll
from tests.ranks.checks import check

pytestmark = [pytest.mark.mpi(min_size=3), pytest.mark.usefixtures("one_host")]


@pytest.fixture(params=["2", "4"])
def tree(request, world, monkeypatch):
    monkeypatch.setenv("MPICOLL_RADIX", request.param)
    with world.dup(backend="shm") as ring:
        assert segment_of(ring).host.radix == int(request.param)
        yield ring


def segment_of(ring):
    return ring._engine.channel._segment


def test_reductions_up_the_tree_keep_the_pairwise_order(tree):
    kinds = ("float32", "sum"), ("bfloat16", "avg"), ("complex64", "prod"), ("float16", "max")
    for dtype, op in kinds:
        for length in (0, 1, 37, 4096 // np.dtype(dtype).itemsize, 5000):
            check(tree, "allreduce", dtype=dtype, op=op, shape=(length,))
            check(tree, "reduce", dtype=dtype, op=op, shape=(length,), root=tree.size - 1)
    check(tree, "allreduce", out="in-place")


@pytest.mark.parametrize("call", ["broadcast", "allgather", "alltoallv", "reduce_scatter"])
def test_other_calls_meet_through_the_tree(tree, call):
    for length in (3, 30_000):
        check(tree, call, shape=(length,), root=1)


def test_every_rank_sees_a_disagreement_anywhere_in_the_tree(tree):
    for odd in range(tree.size):
        for _ in range(3):
            assert tree.allreduce(np.ones(4))[0] == tree.size
        out = np.zeros(4 + (tree.rank == odd))
        with pytest.raises(mpicoll.MismatchError):
            tree.allreduce(np.ones_like(out), out=out)
        assert not out.any()


def test_ranks_must_force_the_same_radix(world, monkeypatch):
    monkeypatch.setenv("MPICOLL_RADIX", "2" if world.rank else "4")
    with pytest.raises(mpicoll.MismatchError, match="MPICOLL_RADIX"):
        world.dup()


def test_a_large_broadcast_takes_two_meetings(world):
    with world.dup(backend="shm") as ring:
        host, x = segment_of(ring).host, np.empty((4 << 20) + 3, "i4")
        host.can_pull = 0
        for round in range(8):
            root, values = round // 4, np.arange(len(x)) + round
            x[:] = values if ring.rank == root else -1
            before = host.step
            ring.broadcast(x, root=root, out=x)
            assert np.array_equal(x, values)
            assert round % 4 < 2 or host.step - before == 2


def test_a_new_ring_commits_little_until_a_call_needs_more(world):
    with open("/proc/sys/vm/overcommit_memory") as policy:
        if policy.read().strip() == "2":
            pytest.skip("all is reserved under strict accounting")

    def committed(mapping):
        pages = np.zeros(mapping.nbytes // mmap.PAGESIZE, np.uint8)
        where = ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.nbytes)
        assert ctypes.CDLL(None).mincore(*where, pages.ctypes) == 0
        return int(np.sum(pages & 1)) * mmap.PAGESIZE // world.size

    with world.dup(backend="shm") as ring:
        ring.allreduce(np.ones(3))
        ring.barrier()
        at_first = committed(segment_of(ring)._mapping)
        ring.barrier()
        ring.allreduce(np.ones(1 << 18))
        assert at_first <= 16 * mmap.PAGESIZE // 2 < committed(segment_of(ring)._mapping)
