"""The sharded softmax and its gradient, beyond ordinary logits."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mpicoll import MismatchError, ops
from tests.operator_cases import assert_close, data, logits_grad, softmax_and_loss


@pytest.fixture
def ring(world):
    with world.dup() as ring:
        yield ring


def check(ring, logits, label, widths, ignore_index=-100):
    mine = slice(sum(widths[: ring.rank]), sum(widths[: ring.rank + 1]))
    attrs = {"ring_id": ring.ring_id, "ignore_index": ignore_index}
    loss_grad = data((*logits.shape[:-1], 1), logits.dtype, 0)
    with np.errstate(all="raise"):
        softmax, loss = ops.c_softmax_with_cross_entropy(logits[..., mine], label, **attrs)
        grad = ops.c_softmax_with_cross_entropy_grad(softmax, label, loss_grad, **attrs)
    whole, expected_loss = softmax_and_loss(logits, label, ignore_index)
    assert_close(softmax, whole[..., mine].astype(logits.dtype))
    # A loss near 0 is the logarithm of a float32 sum near 1, whose steps are 1.2e-7.
    assert_close(loss, expected_loss.astype(logits.dtype), half_atol=5e-7)
    assert len(set(ring.allgather_object(loss.tobytes()))) == 1
    whole[..., mine] = softmax
    expected_grad = logits_grad(whole, label, loss_grad, ignore_index)
    assert_close(grad, expected_grad[..., mine].astype(logits.dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_shards_of_any_width(ring, dtype):
    for widths in ([3] * 5, [3, 2, 0, 5, 1], [2, 2, 4, 2, 2], [301] * 5):
        widths = widths[: ring.size]
        classes = sum(widths)
        label = np.linspace(0, classes - 1, 100).astype(np.int32)[:, None]
        check(ring, data((100, classes), dtype, 0), label, widths)


def test_several_labels_a_row(ring):
    last = 2 * ring.size - 1
    label = np.array([[0, last, 1], [last, last, 0], [-1, 0, -1], [-1, -1, -1]])
    check(ring, data((4, last + 1), "float64", 0), label, [2] * ring.size, ignore_index=-1)


def test_a_class_can_be_the_ignored_one(ring):
    label = np.array([[0], [1]])
    check(ring, data((2, 2 * ring.size), "float32", 0), label, [2] * ring.size, ignore_index=0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_extreme_logits_are_not_clamped(ring, dtype):
    logits = data((4, 2 * ring.size), dtype, 0)
    logits[0, -1], logits[1], logits[2, 0] = 1000, -60000, -500
    logits[3, 1:] = -np.inf  # All of the other ranks' shards are masked out.
    check(ring, logits, np.zeros((4, 1), int), [2] * ring.size)


def test_nan_stays_in_its_row_and_out_of_an_ignored_one(world):
    logits, label = data((3, 2), "float32", world.rank), [0, 1, -100]
    logits[1:, 0] = np.nan if world.rank == 0 else 1
    softmax, loss = ops.c_softmax_with_cross_entropy(logits, label)
    grad = ops.c_softmax_with_cross_entropy_grad(softmax, label, 1.0)
    assert np.isnan(softmax).tolist() == [[False] * 2, [True] * 2, [True] * 2]
    assert np.isnan(grad).tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert loss[0] > 0 and np.isnan(loss[1]) and loss[2] == 0
    assert_array_equal(grad[2], 0)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
def test_one_row_or_none(ring, rows):
    label = np.ones((*rows, 1), np.uint8)
    logits = data((*rows, 2), "float32", ring.rank)
    softmax, loss = ops.c_softmax_with_cross_entropy(logits, label, ring.ring_id)
    grad = ops.c_softmax_with_cross_entropy_grad(softmax, label, loss, ring.ring_id)
    assert (softmax.shape, loss.shape, grad.shape) == (logits.shape, label.shape, logits.shape)


def test_the_gradient_of_equal_shards_is_local(ring):
    softmax, _ = ops.c_softmax_with_cross_entropy(np.zeros((1, 2)), [0], ring.ring_id)
    if ring.rank == 0:
        grad = ops.c_softmax_with_cross_entropy_grad(softmax, [0], 1.0, ring.ring_id)
        assert_close(grad, softmax - [1, 0])
    ring.barrier()


@pytest.mark.parametrize("stray", [-1, 10])
def test_a_label_that_is_no_class_is_an_error_on_all_ranks(world, stray):
    logits = np.zeros((2, 2))
    with pytest.raises(ValueError, match=f"label {stray} in row 1 .* {2 * world.size} classes"):
        ops.c_softmax_with_cross_entropy(logits, [0, stray])
    with pytest.raises(ValueError, match=f"label {stray} in row 1"):
        ops.c_softmax_with_cross_entropy_grad(logits, [0, stray], 1.0)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    ("what", "odd"),
    [
        ("label", {"label": [1, 0]}),
        ("ignore_index", {"ignore_index": 1}),
        ("the dtype of logits", {"logits": np.zeros((2, 2), "float32")}),
        ("the leading shape", {"logits": np.zeros((1, 2, 2)), "label": [[0, 1]]}),
    ],
)
def test_ranks_that_differ_are_named(world, what, odd):
    arguments = {"logits": np.zeros((2, 2)), "label": [0, 1]} | (odd if world.rank == 1 else {})
    with pytest.raises(MismatchError, match=f"differ in {what}.*rank 1 on"):
        ops.c_softmax_with_cross_entropy(**arguments)
    assert ops.c_allreduce_sum(1) == world.size


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_many_blocks_of_rows(ring, dtype):
    label = np.arange(50)[:, None] * ring.size
    check(ring, data((50, 3001 * ring.size), dtype, 0), label, [3001] * ring.size)
