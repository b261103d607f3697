"""Routing rows to the experts that ranks hold, and back.

With E experts on each of n ranks, counts have n * E entries, entry j * E + e being for rank j
and expert e.
"""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .. import arrays
from ..arrays import Operand
from ..collectives import UNKNOWN, Shape
from ..communicator import Communicator
from ..errors import MismatchError, name_ranks
from . import local
from .attributes import fits, ring
from .declarations import Arguments, Gradient, declare, shape_of
from .queueing import is_indirect, when_ready

_COUNTS = ("local_count", "global_count")
_NAMES = ("global_scatter", "global_gather")
_SCATTER, _GATHER = range(2)
_NO_ROWS = "x must have rows, but is a scalar or 0-d"


class _Routes:
    """All that follows from a pair of counts, which a layer uses four times a training step."""

    def __init__(self, local_count: np.ndarray, global_count: np.ndarray, size: int) -> None:
        _check_counts(local_count.shape, global_count.shape, size)
        for role, counts in zip(_COUNTS, (local_count, global_count), strict=True):
            if counts.min() < 0:
                raise ValueError(f"{role}[{counts.argmin()}] is negative: {counts.min()}")
        sent, self.incoming = local_count.reshape(size, -1), global_count.reshape(size, -1)
        # Each pair below is for a scatter and a gather. The gather's counts travel complemented,
        # which tells it from a peer's scatter.
        self.told = sent, ~sent
        self.heard = self.incoming.tobytes(), (~self.incoming).tobytes()
        self.rows_to = tuple(tuple(map(sum, each.tolist())) for each in (sent, self.incoming))
        self.rows = tuple(map(sum, self.rows_to))
        self.regroups = 1 not in sent.shape

    @cached_property
    def by_expert(self) -> np.ndarray:
        """The order of rows that arrive by source rank."""
        return _transposition(self.incoming)

    @cached_property
    def by_source(self) -> np.ndarray:
        """Its inverse."""
        return _transposition(self.incoming.T)


@lru_cache(maxsize=64)
def _routes(local_count: bytes, global_count: bytes, size: int) -> _Routes:
    return _Routes(
        np.frombuffer(local_count, np.int64), np.frombuffer(global_count, np.int64), size
    )


def _routed_shape(arguments: Arguments) -> Shape:
    sent, incoming = ((UNKNOWN,) if arguments[n] is None else arguments[n] for n in _COUNTS)
    _check_counts(sent, incoming, arguments["nranks"] or 1)
    if not (shape := shape_of(arguments)):
        raise ValueError(_NO_ROWS)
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
    if not use_calc_stream or is_indirect(x):
        return when_ready("global_scatter", locals())
    comm = ring("global_scatter", ring_id, nranks)
    source, routes = _agreed(_SCATTER, comm, x, local_count, global_count)
    rows = comm.alltoallv(source.data, routes.rows_to[_SCATTER])
    if routes.regroups:
        rows = source.memory.take(rows, routes.by_expert)
    return arrays.present(rows, source, arrays.ARRAY)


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
    if not use_calc_stream or is_indirect(x):
        return when_ready("global_gather", locals())
    comm = ring("global_gather", ring_id, nranks)
    source, routes = _agreed(_GATHER, comm, x, local_count, global_count)
    rows = source.data
    if routes.regroups:
        rows = source.memory.take(rows, routes.by_source)
    return arrays.present(comm.alltoallv(rows, routes.rows_to[_GATHER]), source, arrays.ARRAY)


def _check_counts(local_count: Shape, global_count: Shape, size: int) -> None:
    for role, shape in zip(_COUNTS, (local_count, global_count), strict=True):
        if len(shape) != 1 or not shape[0] or max(shape[0], 0) % size:
            raise ValueError(
                f"{role} must have one entry for each expert of each of {size} ranks, "
                f"but has shape {shape}"
            )
    if not fits(local_count, global_count):
        raise ValueError(f"local_count has shape {local_count}, but global_count {global_count}")


def _agreed(
    way: int, comm: Communicator, x: Any, local_count: Any, global_count: Any
) -> tuple[Operand, _Routes]:
    """Check the counts against `x`, and then against what the peers will send."""
    try:
        source, sent = local.adopt(x), local.integers(local_count, "local_count")
        incoming = local.integers(global_count, "global_count")
        if sent.ndim != 1 or incoming.ndim != 1:
            _check_counts(sent.shape, incoming.shape, comm.size)
        routes = _routes(sent.tobytes(), incoming.tobytes(), comm.size)
        if not (shape := source.data.shape):
            raise ValueError(_NO_ROWS)
        if routes.rows[way] != shape[0]:
            raise ValueError(
                f"{_COUNTS[way]} adds up to {routes.rows[way]}, but x has {shape[0]} rows"
            )
    except Exception as error:
        comm.reject(_NAMES[way], error)
    theirs = comm.alltoall(routes.told[way])
    if theirs.tobytes() != routes.heard[way]:
        theirs = ~theirs if way == _GATHER else theirs
        comm.reject(_NAMES[way], _disagreement(way, comm, theirs, routes.incoming))
    return source, routes


def _disagreement(
    way: int, comm: Communicator, theirs: np.ndarray, incoming: np.ndarray
) -> Exception:
    if others := np.flatnonzero(theirs[:, 0] < 0).tolist():
        who = name_ranks(others, comm.hosts)
        return MismatchError(f"{_NAMES[way]}: {who} called {_NAMES[1 - way]} instead")
    peer, expert = np.argwhere(theirs != incoming)[0].tolist()
    return ValueError(
        f"global_count[{peer * incoming.shape[1] + expert}] is {incoming[peer, expert]}, but "
        f"{name_ranks([peer], comm.hosts)} has {theirs[peer, expert]} rows for expert {expert} of "
        "this rank; global_count must be the alltoall of local_count"
    )


def _transposition(counts: np.ndarray) -> np.ndarray:
    """For blocks of `counts[i, j]` rows that lie by i and then j, the rows by j and then i."""
    starts = (counts.cumsum().reshape(counts.shape) - counts).T.ravel()
    lengths = counts.T.ravel()
    shifts: np.ndarray = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return shifts + np.arange(len(shifts))
