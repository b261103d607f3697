"""Calls whose sizes change each time, which shm repeats without a new plan from Python."""

from itertools import pairwise

import numpy as np
import pytest

import mpicoll
from mpicoll.conformance.inputs import values
from mpicoll.conformance.layouts import laid_out
from tests.ranks.checks import REPEATS, assert_same, everyone, expected

UNEVEN = ["allgatherv", "gatherv", "alltoallv"]
SCALES = [3, 3, 0, 1, 5, 40, 3, 700, 9000, 2, 0, 30000, 3]


def draw(comm, name, scale, seed, row=(3,)):
    """Every rank's input and counts, and the rows that this rank is told of."""
    counts = np.random.default_rng(seed).integers(0, scale + 1, (comm.size, comm.size))
    rows = counts.sum(1) if name == "alltoallv" else counts[:, 0]
    inputs = [values((n, *row), "f4", rank, seed) for rank, n in enumerate(rows)]
    return inputs, counts.tolist(), (counts[:, comm.rank] if name == "alltoallv" else rows).tolist()


def call(comm, name, x, counts, **options):
    return getattr(comm, name)(x, *[counts] * (name == "alltoallv"), **options)


def result_of(comm, name, inputs, counts):
    return expected(comm, name, inputs, **{"counts": counts} if name == "alltoallv" else {})


@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.parametrize("out", [None, "contiguous", "strided"])
def test_new_counts_on_every_call(comm, name, out):
    for seed, scale in enumerate(SCALES):
        inputs, counts, heard = draw(comm, name, scale, seed)
        result = result_of(comm, name, inputs, counts)
        target = None if out is None or result is None else laid_out(np.zeros_like(result), out)
        mine = (list, tuple, np.array)[(seed + comm.rank) % 3](counts[comm.rank])
        options = {"out": target, "return_counts": True, "async_op": seed % 4 == comm.rank}
        found = call(comm, name, inputs[comm.rank], mine, **options)
        found, told = found.wait() if options["async_op"] else found
        assert_same(found, result, seed)
        assert told == heard
        assert target is None or found is target


@pytest.mark.parametrize("name", UNEVEN)
def test_new_counts_across_chunks(small_chunk_comm, name):
    comm = small_chunk_comm
    for seed, scale in enumerate([1, 4, 30, 100, 400, 2]):
        inputs, counts, _ = draw(comm, name, scale, seed)
        found = call(comm, name, inputs[comm.rank], counts[comm.rank])
        assert_same(found, result_of(comm, name, inputs, counts), seed)


@pytest.mark.parametrize("name", ["allgatherv", "alltoallv"])
@pytest.mark.parametrize("scale", [4, 9000])
def test_out_overlaps_x(comm, name, scale):
    for seed in range(6):
        inputs, counts, heard = draw(comm, name, scale, seed)
        result, rows = result_of(comm, name, inputs, counts), len(inputs[comm.rank])
        start = sum(heard[: comm.rank]) if seed % 2 else 1
        storage = np.zeros((len(result) + rows + 1, 3), np.float32)
        x = storage[start : start + rows]
        x[:] = inputs[comm.rank]
        found = call(comm, name, x, counts[comm.rank], out=storage[: len(result)])
        assert_same(found, result, seed)


@pytest.mark.parametrize("scale", [4, 9000, 60000])
def test_alltoallv_in_place(comm, scale):
    for seed in range(8):
        counts = np.random.default_rng(seed // 2).integers(0, scale, (comm.size, comm.size))
        counts = (counts + counts.T).tolist()
        inputs = [values((sum(each), 3), "f4", rank, seed) for rank, each in enumerate(counts)]
        x = inputs[comm.rank].copy()
        out = np.zeros_like(x) if seed % 4 == comm.rank + 1 else x
        found = comm.alltoallv(x, counts[comm.rank], out=out)
        assert_same(found, result_of(comm, "alltoallv", inputs, counts), seed)


@pytest.mark.parametrize("name", UNEVEN)
def test_a_bad_out_is_refused_after_the_counts_are_known(comm, name):
    for seed in range(8):
        inputs, counts, heard = draw(comm, name, 5, seed)
        x, is_bad = inputs[comm.rank], seed % 4 == 3
        out = np.zeros((sum(heard) + (is_bad and comm.rank == 0), 3), np.float32)
        if is_bad:
            with pytest.raises(ValueError if comm.rank == 0 else mpicoll.PeerError, match="out"):
                call(comm, name, x, counts[comm.rank], out=out)
            assert not out.any()
        else:
            found = call(comm, name, x, counts[comm.rank], out=out)
            assert_same(found, result_of(comm, name, inputs, counts), seed)


@pytest.mark.parametrize("first", [-1, 0, 2, 1.0, None, 1 << 70])
def test_bad_counts_are_refused_after_good_ones(comm, first):
    inputs, ones = everyone(comm, (comm.size, 3)), [1] * comm.size
    for _ in REPEATS:
        comm.alltoallv(inputs[comm.rank], ones)
    with pytest.raises(mpicoll.PeerError if comm.rank else (ValueError, TypeError), match="count"):
        comm.alltoallv(inputs[comm.rank], ones if comm.rank else [first, *ones[1:]])
    assert_same(comm.alltoallv(inputs[comm.rank], ones), expected(comm, "alltoall", inputs))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", UNEVEN)
def test_learnt_rows_of_two_kinds_do_not_match(comm, name):
    drawn = [draw(comm, name, 5, 0, row) for row in [(3,), (1, 3)]]
    for inputs, counts, _ in drawn * 3:
        call(comm, name, inputs[comm.rank], counts[comm.rank])
    inputs, counts, _ = drawn[comm.rank == 0]
    with pytest.raises(mpicoll.MismatchError):
        call(comm, name, inputs[comm.rank], counts[comm.rank])


@pytest.mark.mpi(min_size=2)
def test_learnt_object_calls_do_not_match_other_calls(comm):
    x = np.arange(5, dtype=np.uint8)
    calls = [
        lambda: comm.allgatherv(x),
        lambda: comm.allgather_object(x),
        lambda: comm.broadcast_object(x),
        lambda: comm.broadcast_object(x, root=1),
        lambda: comm.scatter_object([x] * comm.size, root=1),
    ]
    for each in calls * 3:
        each()
    for pair in pairwise(calls):
        with pytest.raises(mpicoll.MismatchError):
            pair[comm.rank == 0]()


def test_objects_of_a_new_length_each_time(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for step, length in enumerate([*range(40), 70_000, 3, 600_000, 0]):
        things = [f"{step} {rank} " + "x" * (length >> rank) for rank in range(comm.size)]
        mine, root = things[comm.rank], step % comm.size
        assert comm.broadcast_object(mine, root=root) == things[root]
        assert comm.scatter_object(things, root=root) == mine
        assert comm.gather_object(mine, root=root) == (things if comm.rank == root else None)
        assert comm.allgather_object(mine) == things
        comm.send_object(mine, after)
        assert comm.recv_object(before) == things[before]


def test_a_root_that_changes_its_length_more_often_than_a_ring_remembers(comm):
    x = values((1100,), "i4", 0)
    for length in range(len(x)):
        assert_same(comm.broadcast(None if comm.rank else x[:length]), x[:length], length)


@pytest.mark.parametrize("kind", [np.bool_, int, float, complex, np.float16, np.int8, np.float64])
def test_repeated_scalars_keep_their_type(comm, kind):
    for step in REPEATS:
        inputs = [np.array(kind(rank + step)) for rank in range(comm.size)]
        found = comm.allreduce(kind(comm.rank + step))
        assert (type(found), found) == (kind, expected(comm, "allreduce", inputs))
        assert_same(comm.allgather(kind(comm.rank + step)), np.stack(inputs))


def test_a_halo_exchange_of_columns_leaves_the_other_columns_alone(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for seed in range(6):
        grids = everyone(comm, (9, 4), seed=seed)
        grid, result = grids[comm.rank].copy(), grids[comm.rank].copy()
        result[:, 0] = grids[before][:, 2]
        out = grid[:, 0]
        assert comm.sendrecv(grid[:, 2], after, before, out=out) is out
        assert_same(grid, result, seed)
