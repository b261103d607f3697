"""What calls take and what they return: scalars, odd dtypes, unused arguments and counts."""

import ml_dtypes
import numpy as np
import pytest

import mpicoll
from mpicoll.conformance.inputs import values
from tests.ranks.checks import REPEATS, assert_same, everyone, expected


@pytest.mark.parametrize("kind", [int, float, complex, np.float32, np.uint8, ml_dtypes.bfloat16])
def test_a_scalar_gives_a_scalar(comm, kind):
    for repeat in REPEATS:
        x, total = kind(comm.rank + repeat), sum(range(repeat, repeat + comm.size))
        results = [comm.allreduce(x), comm.broadcast(x if comm.rank == 0 else None)]
        results.append(comm.sendrecv(x, comm.rank, comm.rank))
        assert results == [total, repeat, x]
        assert {type(each) for each in results} == {kind}
        assert comm.reduce(x) == (total if comm.rank == 0 else None)


def test_a_bool_gives_a_bool(comm):
    assert comm.allreduce(comm.rank == 0, "max") is True
    assert comm.allreduce(comm.rank != 0, "min") is False


@pytest.mark.parametrize("make", [float, np.float64, np.array])
def test_gathering_scalars_gives_one_for_each_rank(comm, make):
    for repeat in REPEATS:
        x, all_ranks = make(comm.rank + repeat + 0.5), np.arange(comm.size) + repeat + 0.5
        assert_same(comm.allgather(x), all_ranks)
        assert_same(comm.allgatherv(x), all_ranks)
        assert_same(comm.gather(x), all_ranks if comm.rank == 0 else None)


def test_a_0d_array_stays_an_array(comm):
    for _ in REPEATS:
        found = comm.allreduce(np.array(2))
        assert (type(found), found.shape, found) == (np.ndarray, (), 2 * comm.size)


def test_the_root_gets_a_copy_of_its_own_input(comm):
    for _ in REPEATS:
        x = np.arange(comm.size * 2)
        for result in (comm.broadcast(x), comm.scatter(x), comm.scatterv(x), comm.allreduce(x)):
            assert not np.shares_memory(result, x)


@pytest.mark.parametrize("name", ["reduce", "gather", "gatherv"])
def test_out_is_left_alone_off_the_root(comm, name):
    for seed in REPEATS:
        inputs = everyone(comm, (5,), seed=seed)
        out = np.zeros(5 if name == "reduce" else 5 * comm.size, np.float32)
        assert_same(getattr(comm, name)(inputs[comm.rank], out=out), expected(comm, name, inputs))
        assert comm.rank == 0 or not out.any()


MOVABLE = [
    *("S5", "U3", "V7", "M8[D]", "m8[ms]", "S0", "i1,f8", ml_dtypes.float8_e4m3fn, np.longdouble),
    np.dtype([("id", "i8"), ("position", "f4", (3,)), ("inner", [("a", "u1"), ("b", "S300")])]),
    np.dtype("V70000"),
]


@pytest.mark.parametrize("dtype", MOVABLE, ids=lambda dtype: np.dtype(dtype).name)
def test_any_dtype_of_fixed_size_moves(comm, small_chunk_comm, dtype):
    dtype = np.zeros(1, dtype).dtype
    for seed, ring in enumerate([comm] * 4 + [small_chunk_comm] * (dtype.itemsize < 1000)):
        inputs = everyone(comm, (comm.size, 2), dtype, seed)
        x = inputs[comm.rank]
        assert_same(ring.broadcast(x if comm.rank == 0 else None), inputs[0])
        assert_same(ring.alltoall(x), expected(comm, "alltoall", inputs))
        assert_same(
            ring.sendrecv(x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size),
            inputs[comm.rank - 1],
        )


@pytest.mark.parametrize("dtype", ["f8", "i2", "c8", "U2", "M8[s]", "i4,f8"])
def test_ranks_may_differ_in_byte_order(comm, dtype):
    for seed in REPEATS:
        inputs = everyone(comm, (7,), dtype, seed)
        x = inputs[comm.rank].astype(np.dtype(dtype).newbyteorder("<>"[comm.rank % 2]))
        assert_same(comm.allgather(x), expected(comm, "allgather", inputs))
        if x.dtype.kind in "fic":
            assert_same(comm.allreduce(x), expected(comm, "allreduce", inputs))


@pytest.mark.parametrize("name", ["allreduce", "broadcast"])
def test_a_column_in_place_leaves_the_other_columns(comm, name):
    for seed in REPEATS:
        tables = everyone(comm, (6, 3), seed=seed)
        table = tables[comm.rank].copy()
        getattr(comm, name)(table[::-1, 0], out=table[::-1, 0])
        assert_same(table[:, 0], expected(comm, name, [each[:, 0] for each in tables]))
        assert_same(table[:, 1:], tables[comm.rank][:, 1:])


def test_an_input_with_a_stride_of_zero(comm):
    for seed in REPEATS:
        inputs = [np.broadcast_to(row, (4, 3)) for row in everyone(comm, (3,), seed=seed)]
        assert_same(comm.allreduce(inputs[comm.rank]), expected(comm, "allreduce", inputs))


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_scatterv_splits_as_array_split(comm, rows):
    for seed in REPEATS:
        x = values((rows, 2), "i4", 0, seed)
        found = comm.scatterv(x if comm.rank == 0 else None)
        assert_same(found, np.array_split(x, comm.size)[comm.rank])


def test_return_counts_gives_the_rows_from_each_rank(comm):
    rank, ranks = comm.rank, list(range(comm.size))
    x, joined = np.full((rank, 2), rank), np.repeat(ranks, ranks)[:, None].repeat(2, axis=1)
    for _ in REPEATS:
        found, counts = comm.allgatherv(x, return_counts=True)
        assert (found.tolist(), counts) == (joined.tolist(), ranks)
        found, counts = comm.gatherv(x, return_counts=True)
        assert (found is None, counts) == (rank != 0, ranks)
        found, counts = comm.scatterv(joined, np.array(ranks), return_counts=True)
        assert (found.tolist(), counts) == (x.tolist(), [rank] + [0] * (comm.size - 1))
        sent = np.repeat(x, comm.size, axis=0)
        found, counts = comm.alltoallv(sent, [rank] * comm.size, return_counts=True)
        assert (found.tolist(), counts) == (joined.tolist(), ranks)
        counts.clear()  # The list is the caller's own.


@pytest.mark.mpi(min_size=2)
def test_a_rank_that_alltoallv_gives_nothing(comm):
    counts = [0 if rank == 1 else 2 for rank in range(comm.size)]
    for seed in REPEATS:
        inputs = everyone(comm, (sum(counts), 3), seed=seed)
        found = comm.alltoallv(inputs[comm.rank], counts)
        assert_same(found, expected(comm, "alltoallv", inputs, counts=[counts] * comm.size))
        assert comm.rank != 1 or found.shape == (0, 3)


def test_op_in_any_letter_case(comm):
    assert comm.allreduce(comm.rank, ["MAX", " Max", "max"][comm.rank % 3]) == comm.size - 1


def test_ranks_may_spell_one_axis_in_two_ways(comm):
    for seed in REPEATS:
        inputs = everyone(comm, (2, 3), seed=seed)
        found = comm.allgather(inputs[comm.rank], axis=[1, -1][comm.rank % 2])
        assert_same(found, np.concatenate(inputs, axis=1))


def test_a_ring_of_ones_keeps_its_mean(comm):
    x = np.ones(100_000, np.float32)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for _ in range(100):
        x = comm.sendrecv(x, after, before, out=np.zeros_like(x))
    assert x.mean() == 1


def test_numbered_broadcasts_are_never_stale(comm):
    x = np.empty(9, np.int64)
    for number in range(20_000 if comm.backend == "shm" else 300):
        x[:] = number if comm.rank == 0 else -1
        comm.broadcast(x, out=x)
        assert x[0] == x[-1] == number


def test_a_barrier_waits_for_every_rank(comm, tmp_path_factory):
    folder = comm.broadcast_object(tmp_path_factory.mktemp("barrier") if comm.rank == 0 else None)
    for repeat in range(8):
        (folder / f"{repeat}-{comm.rank}").touch()
        assert comm.barrier() is None
        assert len(list(folder.glob(f"{repeat}-*"))) == comm.size


def test_explain(comm):
    x = np.zeros(3, np.float16)
    if comm.rank == 0:  # It is local.
        for name in ("allreduce", "Allgather", "allreduce_many", "send", "barrier"):
            choice = comm.explain(name, x, op="max")
            assert (choice.backend, choice.path) == (comm.backend, "native")
            assert comm.backend in str(choice) and choice.reason in str(choice)
        with pytest.raises(ValueError, match=r"unknown call 'all_reduce'.*allreduce"):
            comm.explain("all_reduce", x)
        with pytest.raises(TypeError, match="not defined for float16"):
            comm.explain("allreduce", x, op="band")


def test_auto_takes_shm_only_on_one_host(world):
    assert world.explain("allreduce").backend == world.backend
    assert (world.backend == "shm") == (len(set(world.hosts)) == 1)


@pytest.mark.parametrize("shape", [(), 0, 5, (3, 0), [4, 5], (300, 1001)], ids=str)
def test_empty_gives_an_ordinary_array(comm, shape):
    x, out = comm.empty(shape, np.float32), comm.empty(shape, "f4")
    assert (x.shape, x.dtype) == (np.empty(shape).shape, np.float32)
    assert isinstance(x, np.ndarray) and x.flags.c_contiguous and x.flags.aligned
    for seed in REPEATS:
        inputs = everyone(comm, x.shape, seed=seed)
        x[...] = inputs[comm.rank]
        total = expected(comm, "allreduce", inputs)
        assert_same(comm.allreduce(x, out=out), total)
        assert_same(x, inputs[comm.rank])
        assert_same(comm.allreduce(x, out=x), total)


def test_ranks_may_pass_other_parts_of_other_shared_arrays(comm):
    length, rank = 20_000, comm.rank
    arrays = [comm.empty(4 * length, "f4") for _ in range(2)]
    for seed in range(8):
        inputs = everyone(comm, (length,), seed=seed)
        x = arrays[(rank + seed) % 2][rank * seed :][:length]
        out = arrays[seed // 4][-length - rank - seed :][:length]
        x[:] = inputs[rank]
        assert_same(comm.allreduce(x, out=out), expected(comm, "allreduce", inputs), seed)


def test_a_shared_array_outlives_its_ring_and_its_peers_arrays(comm):
    with comm.dup() as ring:
        kept = ring.empty(30_000, "f4")[10_000:]
        inputs = everyone(comm, kept.shape)
        kept[:] = inputs[comm.rank]
        if comm.rank % 2:
            kept = kept.copy()
        ring.empty(30_000, "f4")[:] = 0
        assert_same(ring.allreduce(kept), expected(comm, "allreduce", inputs))
    for _ in REPEATS:
        assert_same(comm.allreduce(kept), expected(comm, "allreduce", inputs))


def test_empty_checks_its_arguments(comm):
    with pytest.raises(ValueError, match="negative"):
        comm.empty((2, -1))
    with pytest.raises(TypeError, match="objects"):
        comm.empty(2, object)
    if comm.size > 1:
        with pytest.raises(mpicoll.MismatchError, match=r"\(1,\)"):
            comm.empty(comm.rank + 1)
