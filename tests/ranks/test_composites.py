"""Functions as reductions, long doubles, minloc and maxloc, transposes and the object calls."""

import gc
import math
import operator
import threading
import time
from collections import Counter

import numpy as np
import pytest
from mpi4py import MPI

import mpicoll
from mpicoll import dtypes
from mpicoll.collectives import COLLECTIVES, Everyone
from mpicoll.conformance.inputs import values
from tests.ranks.checks import REDUCING, assert_same, everyone, expected


def in_pairs(function, level):
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [function(*pair) for pair in pairs] + level[len(level) // 2 * 2 :]
    return level[0] if level else None


def serial(comm, name, inputs, function, root=0):
    call = Everyone(inputs, lambda level: in_pairs(function, list(level)), root, 0, 0, None)
    return COLLECTIVES[name].expected(call)[comm.rank]


def lopsided(left, right):
    """Neither commutative nor associative."""
    left *= 3
    return left - right * 7


@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("function", [lopsided, np.subtract, np.arctan2])
def test_a_function_is_applied_in_the_pairwise_order(comm, name, function):
    rows = 2 * comm.size + (name == "reduce_scatterv")
    inputs = [np.random.default_rng(rank).random((rows, 3)) for rank in range(comm.size)]
    root = {"root": comm.size - 1} if name == "reduce" else {}
    result = serial(comm, name, [x.copy() for x in inputs], lambda a, b: function(a + 0, b), **root)
    x = inputs[comm.rank].copy()
    assert_same(getattr(comm, name)(x, op=function, **root), result)
    assert_same(x, inputs[comm.rank])
    out = None if result is None else np.zeros((*result.shape, 2))[..., 0]
    assert getattr(comm, name)(x, op=function, out=out, async_op=True, **root).wait() is out
    assert_same(out, result)


@pytest.mark.parametrize("function", [np.subtract, np.arctan2, lopsided])
def test_a_long_allreduce_keeps_the_pairwise_order(comm, function):
    inputs = [
        np.random.default_rng(rank).random((1025 * comm.size, 3)) for rank in range(comm.size)
    ]
    result = in_pairs(lambda a, b: function(a + 0, b), inputs)
    for x in (inputs[comm.rank].copy(), np.asfortranarray(inputs[comm.rank])) * 2:
        assert_same(comm.allreduce(x, function), result)
        assert_same(x, inputs[comm.rank])
    x = np.arange(5003 * comm.size).astype("u1")
    assert_same(comm.allreduce(x, operator.add if comm.rank else np.add), x * np.uint8(comm.size))
    if comm.size > 1:
        with pytest.raises(TypeError, match="op gave float64"):
            comm.allreduce(np.ones(5000 * comm.size, int), np.logaddexp)


def test_a_function_sees_whole_arrays_and_python_s_own_numbers(comm):
    matrices = [np.array([[1, rank + 1], [rank, 2]]) for rank in range(comm.size)]
    assert_same(comm.allreduce(matrices[comm.rank], np.matmul), in_pairs(np.matmul, matrices))
    assert comm.allreduce(6 * 10**30 * (comm.rank + 1), math.gcd) == 6 * 10**30
    assert_same(comm.exscan(np.array([2, 3]), np.multiply), np.array([2, 3]) ** comm.rank)
    many = comm.allreduce_many([matrices[comm.rank]] * 2, np.matmul)
    assert_same(many[1], in_pairs(np.matmul, matrices))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["allreduce", "scan", "allreduce_object"])
def test_a_function_that_raises_on_one_rank(comm, name):
    culprit = int(name == "scan")

    def function(left, right):
        return left + right if comm.rank != culprit else 1 // 0

    with pytest.raises(ZeroDivisionError if comm.rank == culprit else mpicoll.PeerError):
        getattr(comm, name)(np.ones(2), function)
    assert comm.allreduce(1) == comm.size


@pytest.mark.mpi(min_size=2)
def test_bad_functions(comm):
    with pytest.raises(mpicoll.MismatchError, match="maximum"):
        comm.allreduce(np.ones(2), np.add if comm.rank else np.maximum)
    with pytest.raises(mpicoll.PeerError if comm.rank % 2 else Exception, match="op gave float64"):
        comm.allreduce(np.ones(2, int), np.logaddexp)
    with pytest.raises(mpicoll.PeerError if comm.rank % 2 else Exception, match="op gave shape"):
        comm.allreduce(np.ones(2), np.dot)


@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("op", ["sum", "min", "avg"])
def test_long_doubles_keep_their_precision_and_have_no_stray_bytes(comm, name, op):
    tiny = np.finfo(np.longdouble).eps
    inputs = [1 + tiny * 64 * (np.arange(2 * comm.size) + rank) for rank in range(comm.size)]
    function = np.minimum if op == "min" else np.add
    result = serial(comm, name, inputs, function)
    if name == "exscan" and comm.rank == 0:
        result = np.zeros_like(inputs[0]) if op == "sum" else None
    elif op == "avg" and result is not None:
        result = result / len(COLLECTIVES[name].sources(comm.rank, comm.size, 0))
    found = getattr(comm, name)(inputs[comm.rank], op=op)
    assert (found is None) == (result is None)
    if result is not None:
        assert found.dtype == np.longdouble and (found == result).all()
    if name == "allreduce":
        assert len(set(comm.allgather_object(found.tobytes()))) == 1


def test_mpi4py_s_operators(comm):
    inputs = everyone(comm, (5,), "i4")
    for name in ("sum", "prod", "max", "min", "band", "bor", "bxor") * 2:
        found = comm.allreduce(inputs[comm.rank], getattr(MPI, name.upper()))
        assert_same(found, expected(comm, "allreduce", inputs, op=name))
    with pytest.raises(ValueError, match="minloc"):
        comm.allreduce(inputs[comm.rank], MPI.MINLOC)


@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize("dtype", dtypes.REDUCTIONS["min"], ids=str)
def test_minloc_and_maxloc_agree_with_numpy(comm, name, dtype):
    table = np.random.default_rng(1).integers(-1, 2, (comm.size, 43)).astype(dtype)
    if dtype in dtypes.FLOATS:
        odd = np.random.default_rng(2).random(table.shape)
        table[odd < 0.3], table[odd < 0.2], table[odd < 0.1] = -0.0, np.inf, np.nan
    locate, winners = getattr(comm, f"{name}loc"), getattr(table.astype(float), f"arg{name}")(0)
    best, where = locate(table[comm.rank])
    assert_same(best, expected(comm, "allreduce", list(table), op=name))
    assert_same(where, winners)
    out = np.zeros_like(best), np.zeros_like(where)
    found = locate(table[comm.rank], comm.rank * 43 + np.arange(43), out=out, async_op=True).wait()
    assert found[0] is out[0] and found[1] is out[1]
    assert_same(out[1], winners * 43 + np.arange(43))


@pytest.mark.parametrize("shape", [(), (0,), (3, 7), (9001,)])
def test_minloc_where_only_some_ranks_have_plain_arrays(comm, shape):
    table = np.random.default_rng(4).integers(0, 3, (comm.size, *shape))
    indices = np.arange(table.size).reshape(table.shape)
    wanted = table.min(0), np.take_along_axis(indices, table.argmin(0)[None], 0)[0]
    x, index = (np.array(each[comm.rank]) for each in (table, indices))
    forms = [
        lambda: (x, index, None),
        lambda: (x.astype(">i8"), index, None),
        lambda: (x.copy("F"), index.astype("i4"), [np.empty_like(x), np.empty_like(x)]),
        lambda: (x, own := index.copy(), (np.empty_like(x), own)),
        lambda: (own := x.copy(), index, (np.empty_like(x), own)),
        lambda: (x, own := index.copy(), (own, np.empty_like(x))),
        lambda: (x, index, (np.empty_like(x), np.empty_like(x))),
    ]
    for turn in range(len(forms)):
        values, own, out = forms[(turn + comm.rank) % len(forms)]()
        for found, right in zip(comm.minloc(values, own, out=out), wanted, strict=True):
            assert found.shape == shape and np.array_equal(found, right)


@pytest.mark.parametrize("length", [5, 2000])
def test_minloc_in_place_with_one_index(comm, length):
    table = np.random.default_rng(3).choice([0.0, -0.0, 1.0, np.nan], (comm.size, length))
    for index, out in [(None, None), (-comm.size + comm.rank, np.zeros(length, np.int64))]:
        x = table[comm.rank].copy()
        best, where = comm.minloc(x, index, out=None if out is None else (x, out))
        assert np.array_equal(best, table.min(0), equal_nan=True)
        assert_same(where, table.argmin(0) - (0 if index is None else comm.size))
        assert out is None or (best is x and where is out)
    x = np.arange(5.0) + comm.rank
    with pytest.raises(TypeError, match="int32"):
        comm.minloc(x, out=(kept := np.zeros(5), np.zeros(5, "i4")))
    assert not kept.any()


def test_minloc_behind_a_callback_that_converts_a_number(comm):
    def add_later(_):
        time.sleep(0.1)
        comm.allreduce(comm.rank and 0.5)

    go = threading.Event()
    (work := comm.enqueue(go.wait)).add_done_callback(add_later)
    go.set()
    while not work.done():
        time.sleep(0.001)
    assert comm.minloc(1.0 + comm.rank) == (1.0, 0)


@pytest.mark.mpi(min_size=2)
def test_minloc_while_another_thread_holds_all_objects(comm):
    held, x = [], np.arange(4.0) - comm.rank
    comm.minloc(x)
    (monitor := threading.Timer(0.02, lambda: held.extend(gc.get_objects()))).start()
    time.sleep(0.2 * bool(comm.rank))
    found = comm.minloc(x)
    monitor.join()
    held.clear()
    assert found[1].tolist() == [comm.size - 1] * 4


def test_minloc_of_numbers(comm):
    assert comm.minloc(1.5 - (comm.rank > 0), 100 - comm.rank) == (
        (0.5, 101 - comm.size) if comm.size > 1 else (1.5, 100)
    )
    best, where = comm.maxloc(np.float32(comm.rank), np.int32(7 + comm.rank))
    assert (type(best), best, where) == (np.float32, comm.size - 1, comm.size + 6)
    with pytest.raises(TypeError, match="index"):
        comm.minloc(np.ones(2), 0.5)
    with pytest.raises(ValueError, match="int64"):
        comm.minloc(np.ones(2), np.uint64(2**63 + 1))


@pytest.mark.parametrize("axes", [(0, 1), (1, 0), (2, 1), (-1, -1), (1, 1)])
@pytest.mark.parametrize("depth", [2, 3000])
def test_transposes(small_chunk_comm, comm, axes, depth):
    ring, n, options = (comm if depth > 2 else small_chunk_comm), comm.size, {}
    options["split_axis"], options["concat_axis"] = split, concat = axes
    for seed in range(2):
        inputs = everyone(ring, (2 * n, 9 * n, depth * n), "i2", seed)
        result = expected(ring, "alltoall", inputs, axis=split, concat_axis=concat)
        assert_same(ring.alltoall(inputs[ring.rank], **options), result)
        shapes = np.tile([2 * n + 1, 7, depth + seed], (n, 1))
        shapes[:, concat] += np.arange(n) % 3
        inputs = [values(tuple(shape), "i2", rank, seed) for rank, shape in enumerate(shapes)]
        result = expected(ring, "alltoallv", inputs, axis=split, concat_axis=concat)
        assert_same(ring.alltoallv(inputs[ring.rank], out=np.zeros_like(result), **options), result)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("name", ["reduce_scatterv", "alltoallv"])
def test_counts_that_all_ranks_must_share(comm, name):
    options = {"concat_axis": 1} if name == "alltoallv" else {}
    counts = np.roll(np.arange(comm.size), comm.rank == 0)
    for _ in range(2):
        with pytest.raises(mpicoll.MismatchError, match="counts"):
            getattr(comm, name)(np.ones((counts.sum(), 2)), counts, **options)


def test_object_reductions_and_exchanges(comm):
    mine = [comm.rank]
    assert comm.allreduce_object(mine, operator.iadd) == list(range(comm.size))
    assert mine == [comm.rank]
    words = [str(rank) for rank in range(comm.size)]
    assert comm.allreduce_object(words[comm.rank], "({}{})".format) == in_pairs(
        "({}{})".format, words
    )
    assert comm.allreduce_object(Counter(a=1)) == Counter(a=comm.size)
    assert comm.allreduce_object((comm.rank % 2, "x"), MPI.MAX) == (int(comm.size > 1), "x")
    for length in (1, 5000, 0):
        found = comm.alltoall_object([(comm.rank, peer, "x" * length) for peer in range(comm.size)])
        assert found == [(peer, comm.rank, "x" * length) for peer in range(comm.size)]


def test_allreduce_many_takes_a_dict_or_any_iterable(comm):
    inputs = {key: everyone(comm, (3,), seed=seed) for seed, key in enumerate("abc")}
    sums = {key: expected(comm, "allreduce", each) for key, each in inputs.items()}
    mine = {key: inputs[key][comm.rank].copy() for key in ("cab" if comm.rank else "abc")}
    assert_same(comm.allreduce_many(mine[key] for key in "ba")[0], sums["b"])
    found = comm.allreduce_many(mine, out=mine)
    assert list(found) == list(mine)
    for key in mine:
        assert found[key] is mine[key]
        assert_same(mine[key], sums[key])
    if comm.size > 1:
        with pytest.raises(mpicoll.MismatchError, match="keys"):
            comm.allreduce_many({"b" if comm.rank else "a": np.ones(2)})


@pytest.mark.parametrize("name", ["allreduce", "reduce", "scan"])
def test_a_repeated_function_call_neither_changes_nor_returns_its_input(comm, name):
    def add_in_place(left, right):
        left += right
        right[...] = -1
        return left

    last = comm.rank if name == "scan" else comm.size - 1
    for op in (np.add, add_in_place):
        for step in range(3):
            x = np.arange(4) + 10 * comm.rank + step
            found = getattr(comm, name)(x, op)
            assert x.tolist() == [i + 10 * comm.rank + step for i in range(4)]
            if name != "reduce" or comm.rank == 0:
                assert not np.shares_memory(found, x)
                assert found.tolist() == [(i + step + 5 * last) * (last + 1) for i in range(4)]


@pytest.mark.parametrize("long_rank", [None, 0, -1])
def test_objects_are_reduced_alike_whichever_is_long(comm, long_rank):
    texts = [str(rank) for rank in range(comm.size)]
    if long_rank is not None:
        texts[long_rank] *= 20_000
    own = [texts[comm.rank]]
    assert comm.allreduce_object(own, operator.iadd) == texts and own == [texts[comm.rank]]
