"""An embedding whose table is split by rows between ranks."""

from typing import Any

import numpy as np

from .. import arrays, dtypes
from ..collectives import UNKNOWN, Shape
from . import arithmetic, local
from .attributes import at_least, fits, naming
from .declarations import Arguments, Gradient, declare, shape_of
from .queueing import keep_gradient

_SUMMED = dtypes.FLOATS + dtypes.COMPLEXES


def _check(table: Shape, start_index: Any, vocab_size: Any) -> tuple[int, int]:
    if len(table) != 2:
        raise ValueError(f"w must have shape (rows, width), got {table}")
    start = at_least("start_index", start_index, 0)
    vocabulary = at_least("vocab_size", vocab_size, UNKNOWN)
    return start, vocabulary


def _own_rows(table: Shape, ids: np.ndarray, start_index: Any, vocab_size: Any) -> np.ndarray:
    """The row in this rank's table of each of the flattened `ids`: negative for another rank's."""
    start, vocabulary = _check(table, start_index, vocab_size)
    if ids.size and (lowest := ids.min()) < 0:
        raise ValueError(f"id {lowest} is negative, so no rank owns it")
    if ids.size and vocabulary != UNKNOWN and (highest := ids.max()) >= vocabulary:
        raise ValueError(f"id {highest} is not below vocab_size={vocabulary}, so no rank owns it")
    rows = ids.ravel() - start
    return np.where(rows < table[0], rows, -1)


def _looked_up_shape(arguments: Arguments) -> Shape:
    _check(table := shape_of(arguments, "w"), arguments["start_index"], arguments["vocab_size"])
    return (*shape_of(arguments, "ids"), table[1])


@declare(
    _looked_up_shape,
    Gradient("c_embedding_grad", receives="out_grad", saved=("w", "ids")),
    inputs=("w", "ids"),
    is_local=True,
)
def c_embedding(w: Any, ids: Any, start_index: int = 0, vocab_size: int = -1) -> Any:
    """Row `id - start_index` of `w` for each of `ids`, and zeros for other ranks' ids. Local.

    A negative id is an error, and so is one of `vocab_size` or more where that is given.
    """
    try:
        keep_gradient("c_embedding", w)
        weights, wanted = local.adopt(w, "w"), local.integers(ids, "ids")
        rows = _own_rows(weights.data.shape, wanted, start_index, vocab_size)
    except (TypeError, ValueError) as error:
        raise naming("c_embedding", error) from None
    result = weights.memory.take(weights.data, rows)
    if not result.dtype.isnative:
        result = local.contiguous_copy(weights.memory, result)
    return arrays.present(result.reshape((*wanted.shape, result.shape[1])), weights, arrays.ARRAY)


def _check_grad(table: Shape, ids: Shape, out_grad: Shape) -> None:
    if not fits(out_grad, expected := (*ids, table[1])):
        raise ValueError(f"out_grad has shape {out_grad}, but the embedding has shape {expected}")


def _table_shape(arguments: Arguments) -> Shape:
    _check(table := shape_of(arguments, "w"), arguments["start_index"], arguments["vocab_size"])
    if arguments["ids"] is not None and arguments["out_grad"] is not None:
        _check_grad(table, arguments["ids"], arguments["out_grad"])
    return table


@declare(_table_shape, inputs=("w", "ids", "out_grad"), is_local=True)
def c_embedding_grad(
    w: Any, ids: Any, out_grad: Any, start_index: int = 0, vocab_size: int = -1
) -> Any:
    """The dense gradient of `w`. Repeated ids add up, and other ranks' ids are dropped. Local."""
    try:
        weights, wanted = local.adopt(w, "w"), local.integers(ids, "ids")
        grad, shape = local.adopt(out_grad, "out_grad"), weights.data.shape
        rows = _own_rows(shape, wanted, start_index, vocab_size)
        dtype = local.floats(weights, "w", _SUMMED)
        local.floats(grad, "out_grad", _SUMMED if dtype.kind == "c" else dtypes.FLOATS)
        _check_grad(shape, wanted.shape, grad.data.shape)
    except (TypeError, ValueError) as error:
        raise naming("c_embedding_grad", error) from None
    result, places = np.zeros(shape, dtype), np.flatnonzero(rows >= 0)
    rows = rows[places]
    with np.errstate(all="ignore"):
        terms = local.on_host(grad).reshape(wanted.size, shape[1])
        terms = arithmetic.widened(terms, dtypes.accumulator(dtype))
        if dtype in dtypes.HALVES:
            used, slots = np.unique(rows, return_inverse=True)
            sums = np.zeros((len(used), shape[1]), terms.dtype)
            arithmetic.add_rows(sums, slots, terms, places)
            arithmetic.round_into(rounded := np.empty(sums.shape, dtype), sums)
            result[used] = rounded
        else:
            arithmetic.add_rows(result, rows, terms, places)
    return local.from_host(result, weights)
