"""Routing rows to the experts that ranks hold, and back.

With E experts on each of n ranks, counts have n * E entries, entry j * E + e being for rank j
and expert e.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import arrays
from ..arrays import Operand
from ..collectives import UNKNOWN, Shape
from ..communicator import Communicator
from ..errors import MismatchError, name_ranks
from ..streams import Work
from . import local
from .attributes import fits, ring
from .declarations import Arguments, Gradient, declare, shape_of
from .queueing import when_ready

_COUNTS = ("local_count", "global_count")
_NAMES = ("global_scatter", "global_gather")


class _Routes(NamedTuple):
    """Checked counts, with a row for each rank and a column for each expert."""

    local: np.ndarray
    incoming: np.ndarray


def _routed_shape(arguments: Arguments) -> Shape:
    shape, size = shape_of(arguments), arguments["nranks"] or 1
    sent, incoming = ((UNKNOWN,) if arguments[n] is None else arguments[n] for n in _COUNTS)
    _check_shapes(shape, sent, incoming, size)
    return (UNKNOWN, *shape[1:])


@declare(_routed_shape, Gradient("global_gather", saved=_COUNTS), inputs=("x", *_COUNTS))
def global_scatter(
    x: Any,
    local_count: Any,
    global_count: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    use_calc_stream: bool = True,
) -> Any:
    """The rows that all ranks have for this rank's experts: by expert, then by source rank.

    `x` holds `local_count[j * E + e]` rows for expert e of rank j, in that order.
    `global_count` is the `alltoall` of `local_count`.
    """
    if not use_calc_stream or isinstance(x, Work):
        return when_ready("global_scatter", locals())
    comm = ring("global_scatter", ring_id, nranks)
    source, routes = _agreed("global_scatter", comm, x, local_count, global_count)
    rows = comm.alltoallv(source.data, routes.local.sum(1))
    return arrays.present(_transposed(source, rows, routes.incoming), source, arrays.ARRAY)


@declare(_routed_shape, Gradient("global_scatter", saved=_COUNTS), inputs=("x", *_COUNTS))
def global_gather(
    x: Any,
    local_count: Any,
    global_count: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    use_calc_stream: bool = True,
) -> Any:
    """The inverse of `global_scatter` with the same counts: rows go back where they came from."""
    if not use_calc_stream or isinstance(x, Work):
        return when_ready("global_gather", locals())
    comm = ring("global_gather", ring_id, nranks)
    source, routes = _agreed("global_gather", comm, x, local_count, global_count)
    rows = _transposed(source, source.data, routes.incoming.T)
    return arrays.present(comm.alltoallv(rows, routes.incoming.sum(1)), source, arrays.ARRAY)


def _check_shapes(x: Shape, local_count: Shape, global_count: Shape, size: int) -> None:
    if not x:
        raise ValueError("x must have rows, but is a scalar or 0-d")
    for role, shape in zip(_COUNTS, (local_count, global_count), strict=True):
        if len(shape) != 1 or not shape[0] or max(shape[0], 0) % size:
            raise ValueError(
                f"{role} must have one entry for each expert of each of {size} ranks, "
                f"but has shape {shape}"
            )
    if not fits(local_count, global_count):
        raise ValueError(f"local_count has shape {local_count}, but global_count {global_count}")


def _agreed(
    name: str, comm: Communicator, x: Any, local_count: Any, global_count: Any
) -> tuple[Operand, _Routes]:
    """Check the counts against `x`, and then against what the peers will send."""
    which = _NAMES.index(name)
    try:
        source = local.adopt(x)
        counts = local.integers(local_count, _COUNTS[0]), local.integers(global_count, _COUNTS[1])
        _check_shapes(source.data.shape, counts[0].shape, counts[1].shape, comm.size)
        listed = [each.tolist() for each in counts]
        for role, each in zip(_COUNTS, listed, strict=True):
            if min(each) < 0:
                raise ValueError(f"{role}[{each.index(min(each))}] is negative: {min(each)}")
        if (total := sum(listed[which])) != (rows := source.data.shape[0]):
            raise ValueError(f"{_COUNTS[which]} adds up to {total}, but x has {rows} rows")
    except Exception as error:
        comm.reject(name, error)
    routes = _Routes(counts[0].reshape(comm.size, -1), counts[1].reshape(comm.size, -1))
    # Complemented for a gather, which tells it from a peer's scatter with the same counts.
    theirs = comm.alltoall(~routes.local if which else routes.local)
    theirs = ~theirs if which else theirs
    if theirs.tobytes() != routes.incoming.tobytes():
        comm.reject(name, _disagreement(name, comm, theirs, routes.incoming))
    return source, routes


def _disagreement(
    name: str, comm: Communicator, theirs: np.ndarray, incoming: np.ndarray
) -> Exception:
    if others := np.flatnonzero(theirs[:, 0] < 0).tolist():
        other = _NAMES[1 - _NAMES.index(name)]
        return MismatchError(f"{name}: {name_ranks(others, comm.hosts)} called {other} instead")
    peer, expert = np.argwhere(theirs != incoming)[0].tolist()
    return ValueError(
        f"global_count[{peer * incoming.shape[1] + expert}] is {incoming[peer, expert]}, but "
        f"{name_ranks([peer], comm.hosts)} has {theirs[peer, expert]} rows for expert {expert} of "
        "this rank; global_count must be the alltoall of local_count"
    )


def _transposed(source: Operand, data: Any, counts: np.ndarray) -> Any:
    """`data` holds blocks of `counts[i, j]` rows, by i and then j. Order them by j and then i."""
    if 1 in counts.shape:
        return data
    starts = (counts.cumsum().reshape(counts.shape) - counts).T.ravel()
    lengths = counts.T.ravel()
    shifts = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return local.take_rows(source, data, shifts + np.arange(len(shifts)))
