"""c_embedding and its gradient, which need no ring."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mpicoll import ops
from tests.operator_cases import data

TABLE = data((3, 2), "float32", 0)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", ">u8"])
def test_ids_of_any_integer_type(dtype):
    rows = ops.c_embedding(TABLE, np.array([0, 251, 255], dtype), start_index=250)
    assert_array_equal(rows, [[0, 0], TABLE[1], [0, 0]])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 2)])
@pytest.mark.parametrize("table", [TABLE, TABLE[:0], TABLE[:, :0]], ids=["full", "empty", "narrow"])
def test_shapes(shape, table):
    ids = np.ones(shape, int)
    rows = ops.c_embedding(table, ids)
    assert (rows.shape, rows.dtype) == ((*shape, table.shape[1]), table.dtype)
    assert ops.c_embedding_grad(table, ids, rows).shape == table.shape


def test_other_ranks_ids_give_zeros_whatever_the_values():
    assert_array_equal(ops.c_embedding(np.full((1, 2), np.nan), [1]), [[0, 0]])
    grad = ops.c_embedding_grad(TABLE, [7, 1, 1], np.array([[np.nan] * 2, [1, 2], [3, 4]]))
    assert_array_equal(grad, np.array([[0, 0], [4, 6], [0, 0]], "float32"), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_gradients_are_summed_wide(dtype):
    grad = ops.c_embedding_grad(TABLE.astype(dtype), [2] * 4096, np.ones((4096, 2), dtype))
    assert_array_equal(grad, np.array([[0, 0], [0, 0], [4096, 4096]], dtype), strict=True)


@pytest.mark.parametrize(
    ("ids", "attrs", "message"),
    [
        ([0, -1], {}, "id -1 is negative"),
        ([0, 6], {"vocab_size": 6}, "id 6 is not below vocab_size=6"),
        ([0.0, 1.0], {}, "ids must hold integers"),
        (np.array([0, 1 << 63], np.uint64), {}, "beyond int64"),
        ([0, 1], {"start_index": -1}, "start_index must be at least 0, got -1"),
    ],
)
def test_ids_that_no_rank_owns_are_refused(ids, attrs, message):
    with pytest.raises((ValueError, TypeError), match=f"^c_embedding: .*{message}"):
        ops.c_embedding(TABLE, ids, **attrs)
    with pytest.raises((ValueError, TypeError), match=f"^c_embedding_grad: .*{message}"):
        ops.c_embedding_grad(TABLE, ids, TABLE[:2], **attrs)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_compiled_gradient_has_numpys_bits(dtype):
    ids, terms = np.random.default_rng(0).integers(0, 900, 2000), data((2000, 70), dtype, 0)
    whole = np.zeros((900, 70), "float32")
    np.add.at(whole, ids, terms.astype("float32"))
    grad = ops.c_embedding_grad(np.empty((600, 70), dtype), ids, terms, start_index=200)
    assert_array_equal(grad, whole[200:800].astype(dtype), strict=True)


def test_a_strided_table_is_not_copied():
    table = np.broadcast_to(TABLE[1], (1 << 40, 2))
    assert_array_equal(ops.c_embedding(table, [1 << 39, 1 << 40]), [TABLE[1], [0, 0]])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("tokens", [5, 20000], ids=["few", "compiled"])
def test_complex_tables(dtype, tokens):
    ids, terms = np.random.default_rng(0).integers(0, 4, tokens), data((tokens, 2), dtype, 0)
    whole = np.zeros((4, 2), dtype)
    np.add.at(whole, ids, terms)
    assert whole.imag.any()
    grad = ops.c_embedding_grad(np.empty((4, 2), dtype), ids, terms)
    assert_array_equal(grad, whole, strict=True)


def test_a_real_table_refuses_a_complex_gradient():
    with pytest.raises(TypeError, match=r"out_grad must be one of .* got complex64"):
        ops.c_embedding_grad(TABLE, [0], np.ones((1, 2), "complex64"))
