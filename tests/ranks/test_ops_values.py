"""Each operator against serial NumPy, and the worked examples of docs/operators.md."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mpicoll import ops
from tests.operator_cases import CASES, cases_with, data

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def awkward(array):
    """The same values, strided, reversed, read-only and in the other byte order."""
    store = np.zeros((*array.shape[::-1], 2), array.dtype.newbyteorder())
    view = store[::-1, ..., 1].T
    view[...] = array
    view.flags.writeable = False
    return view


@pytest.fixture(scope="module")
def pair(world):
    """A ring of two ranks in reverse, so that its ranks are not the world's. None on the rest."""
    ring = ops.c_comm_init([1, 0])
    yield ring
    if ring is not None:
        ring.close()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_serial_numpy_with_the_inferred_shape(comm, case):
    for dtype in FLOATS + ([] if case.floats_only else ["int32", "int64"]):
        inputs = case.inputs(comm.rank, comm.size, dtype)
        result = case.call(comm, *inputs)
        case.check(result, case.expected(comm, dtype))
        for given, fresh in zip(inputs, case.inputs(comm.rank, comm.size, dtype), strict=True):
            assert_array_equal(given, fresh)
    shape = ops.infer_shape(case.name, *(x.shape for x in inputs), **case.attributes(comm))
    if isinstance(result, tuple):
        assert shape == tuple(each.shape for each in result)
    elif result is not None:
        assert shape == ((-1, *result.shape[1:]) if "global" in case.name else result.shape)
        assert not np.shares_memory(result, inputs[0])


def test_layout_changes_nothing(small_chunk_comm):
    comm = small_chunk_comm
    for case in CASES:
        inputs = case.inputs(comm.rank, comm.size, "float32")
        inputs = inputs if comm.rank % 2 else map(awkward, inputs)
        case.check(case.call(comm, *inputs), case.expected(comm, "float32"))


def test_writes_to_out_and_in_place(comm):
    for case in cases_with("out"):
        (x,), expected = (
            case.inputs(comm.rank, comm.size, "float32"),
            case.expected(comm, "float32"),
        )
        shape = x.shape if expected is None else expected.shape
        places = [np.zeros(shape, x.dtype), np.zeros(shape, x.dtype, order="F")]
        for out in places + [x] * (shape == x.shape):
            result = case.call(comm, x, out=out)
            assert result is (None if expected is None else out)
            case.check(result, expected)


def test_only_the_root_needs_an_input(comm):
    whole = data((comm.size, 3), "int32", 0)
    x = whole if comm.rank == 0 else None
    assert_array_equal(ops.c_broadcast(x, ring_id=comm.ring_id), whole)
    assert_array_equal(ops.c_scatter(x, ring_id=comm.ring_id), whole[[comm.rank]])


def test_scalars_stay_scalars(world):
    assert ops.c_allreduce_sum(1.5) == 1.5 * world.size
    assert type(ops.c_identity(2)) is int


@pytest.mark.mpi(min_size=2)
def test_worked_examples(pair):
    if pair is None:
        return
    rank, ring = pair.rank, {"ring_id": pair.ring_id}

    x = np.array([[10], [11], [12], [13]]) + 10 * rank
    counts = [([2, 1, 0, 1], [2, 1, 1, 1]), ([1, 1, 2, 0], [0, 1, 2, 0])][rank]
    routed = ops.global_scatter(x, *counts, **ring)
    assert routed.ravel().tolist() == [[10, 11, 20, 12, 21], [22, 23, 13]][rank]
    assert_array_equal(ops.global_gather(routed, *counts, **ring), x)

    ops.partial_send(np.array([[1, 2, 3], [4, 5, 6]]), 1 - rank, num=3, id=1, **ring)
    part = ops.partial_recv(1 - rank, out_shape=[2, 3], dtype="int64", num=3, id=1, **ring)
    assert part.tolist() == [[0, 0, 3], [4, 0, 0]]
    assert ops.partial_allgather(np.arange(1, 5) + 4 * rank, **ring).tolist() == [1, 2, 7, 8]

    x = np.array([[1, 2], [3, 4]]) + 4 * rank
    joined = ops.c_concat(x, **ring)
    assert joined.tolist() == [[1, 2, 5, 6], [3, 4, 7, 8]]
    assert_array_equal(ops.c_split(joined, **ring), x)

    rows = ops.c_embedding(np.array([[1.0], [2.0]]) + 2 * rank, [0, 3, 9], start_index=2 * rank)
    assert rows.tolist() == [[[1], [0], [0]], [[0], [4], [0]]][rank]

    logits, label = np.array([[1.0, 2.0]]) + 2 * rank, np.array([[2]])
    softmax, loss = ops.c_softmax_with_cross_entropy(logits, label, **ring)
    grad = ops.c_softmax_with_cross_entropy_grad(softmax, label, np.ones((1, 1)), **ring)
    assert_allclose(loss, [[1.440190]], atol=1e-6)
    assert_allclose(softmax[0], [[0.032059, 0.087144], [0.236883, 0.643914]][rank], atol=1e-6)
    assert_allclose(grad[0], [[0.032059, 0.087144], [-0.763117, 0.643914]][rank], atol=1e-6)

    x = data((2, 3), "float32", 0)
    ops.send_v2(x, 1 - rank, dynamic_shape=True, **ring)
    assert_array_equal(ops.recv_v2(1 - rank, out_shape=[7], dynamic_shape=True, **ring), x)


@pytest.mark.mpi(min_size=2)
def test_every_operator_keeps_to_its_ring(pair):
    for case in CASES if pair else []:
        result = case.call(pair, *case.inputs(pair.rank, 2, "float64"))
        case.check(result, case.expected(pair, "float64"))
    if pair:
        ops.barrier(ring_id=pair.ring_id)


def test_routing_with_nothing_for_a_rank_or_for_anyone(comm):
    for rows in (2, 0):
        local_count = np.zeros((comm.size, 2), np.int32)
        local_count[0, 1] = rows
        counts = local_count.ravel(), ops.alltoall(local_count, comm.ring_id).ravel()
        x = data((rows, 2, 3), "int64", comm.rank)
        routed = ops.global_scatter(x, *counts, ring_id=comm.ring_id)
        sent = np.concatenate([data((rows, 2, 3), "int64", r) for r in range(comm.size)])
        assert_array_equal(routed, sent[:0] if comm.rank else sent, strict=True)
        assert_array_equal(ops.global_gather(routed, *counts, ring_id=comm.ring_id), x, strict=True)
