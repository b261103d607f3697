"""The plan cache: each kind of call is prepared once, and then found by its arguments' values."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np

from .. import dtypes, reductions
from ..arrays import ARRAY, CPU, PYTHON_SCALAR
from ..backend import Call
from ..collectives import ALLGATHER, ALLTOALL, BARRIER, BROADCAST, Collective, Shape
from ..kernels import routing as rules
from ..kernels.channel import barrier_call
from ..kernels.native.records import words_of
from ..kernels.prepared import ANNOUNCED_WORDS, PlanCache, PreparedCall
from ..kernels.registry import Backends
from ..kernels.routing import NO_OPTION, NOTE_WORDS, Routing
from ..transport.ring import Ring
from . import layout, numbers
from .arguments import Arguments
from .requests import Request, sign
from .routed import flat_call, routing_for

WORD = np.dtype(np.int64)


def key_of(given: Arguments, dtype: dtypes.DType | None, ndim: int = 0, form: int = ARRAY) -> int:
    """The key that compiled code works out for the same arguments. Raises if an option is bad."""
    op = hash(given.op) if type(given.op) is str else id(given.op)
    flags = form, given.x is not None, given.counts is not None
    return _hashed(
        id(given.collective), op, given[4:7], 0 if dtype is None else hash(dtype), ndim, flags
    )


@lru_cache(maxsize=1024)
def _hashed(collective: int, op: int, options: Any, dtype: int, ndim: int, flags: Any) -> int:
    key = rules.options_key(collective, op, *(NO_OPTION if n is None else n for n in options))
    return rules.call_key(key, dtype, ndim, *flags)


class Preparer:
    def __init__(self, ring: Ring, backends: Backends, cache: PlanCache) -> None:
        self._ring, self._backends, self._cache = ring, backends, cache

    def keep(self, key: int, prepared: PreparedCall, op: Any = None) -> None:
        if type(op) is not str:  # The key stands for it by its address.
            prepared.memo[id(op)] = op
        self._cache.put(key, prepared)

    def prepare(self, given: Arguments, request: Request, ordinals: Any = ()) -> PreparedCall:
        """`request` is complete. For a call on devices, `ordinals` has each rank's."""
        collective, ring = given.collective, self._ring
        assert request.dtype is not None and request.shape is not None
        dtype, reduction, ndim = dtypes.decode(request.dtype), request.reduction, len(request.shape)
        axes = request.axis or 0, request.concat_axis or 0
        routing = routing_for(collective, ring.rank, ring.size, request.root or 0, ndim, *axes)
        routing.signature, routing.itemsize = request.kind(ordinals), dtype.itemsize
        if collective.from_root and collective.uneven and not collective.private:
            routing.checks_counts = given.x is not None or given.counts is not None
        memo, pack, unpack = {"ordinals": ordinals}, None, None
        schedules = self._compile(collective, request, routing, dtype, memo)
        if schedules and self._backends.channel.interleaves and reduction is None:
            routing.interleaves = routing.split > 0 or routing.join > 0
        else:
            if routing.split > 0:
                pack = partial(layout.pack_blocks, routing.split, collective.uneven)
            if routing.join > 0:
                unpack = partial(layout.unpack_blocks, routing.join, collective.uneven)
        if (pack or unpack) and not collective.uneven:
            chunk = ring.settings.chunk
            routing.longest = layout.longest_tile(ring.size, dtype, request.device, chunk)
        if reduction is not None and request.form == PYTHON_SCALAR and dtype == WORD:
            routing.largest = numbers.largest(reduction, ring.size)
        if reduction is not None and routing.has_result and not routing.sources_end:
            memo["identity"] = identity = reductions.identity(reduction, dtype)
            routing.has_result, unpack = identity is not None, partial(_fill, identity)
        routing.fills_in_place, routing.has_gaps = unpack is None, dtypes.has_gaps(dtype)
        is_scalar = request.form != ARRAY and not routing.ndim
        return PreparedCall(
            *(collective, request, routing, words_of(routing), dtype),
            None if dtype.names is None else partial(dtypes.decode, request.dtype),
            _scalar_maker(request.form) if is_scalar else None,
            *(pack, unpack, schedules, memo),
        )

    def prepare_barrier(self, request: Request) -> PreparedCall:
        routing = routing_for(BARRIER, self._ring.rank, self._ring.size, ndim=0)
        routing.signature, routing.has_input, routing.has_result = sign(request.essence()), 0, 0
        schedules = self._backends.channel.compile(barrier_call(self._ring.size), None, None)
        words = words_of(routing)
        return PreparedCall(
            BARRIER, request, routing, words, dtypes.BOOL, None, None, None, None, schedules, {}
        )

    def _compile(
        self,
        collective: Collective,
        request: Request,
        routing: Routing,
        dtype: dtypes.DType,
        memo: dict[Any, Any],
    ) -> tuple[Any, ...] | None:
        backends, carrier = self._backends, collective.runs_as or collective
        root, place = routing.root, (routing.rank, routing.size)
        if routing.exchanges:
            exchange = ALLTOALL if collective.splits else ALLGATHER
            memo["notes"] = flat_call(exchange, WORD, None, 0, *place, NOTE_WORDS, 0)
        memo["on_channel"] = (
            request.device == CPU
            and (collective.private or backends.channel_runs_host_calls)
            and backends.channel.supports(carrier, dtype, request.reduction).path is not None
        )
        if not memo["on_channel"] or (collective.from_root and routing.ndim >= ANNOUNCED_WORDS):
            return None
        announcement = None
        if collective.from_root and not collective.private:
            signature = sign(collective.name, root)
            announcement = flat_call(
                BROADCAST, WORD, None, root, *place, ANNOUNCED_WORDS, signature
            )
        kind = Call(carrier, dtype, request.reduction, root, (), (), 0, 0)
        return backends.channel.compile(kind, memo.get("notes"), announcement)


def input_shape(given: Arguments, result: Shape, size: int) -> Shape:
    """The shape of the root's `x`, as far as that of another rank's result tells it."""
    collective, lengths = given.collective, list(result)
    if collective.splits and not collective.uneven:
        lengths[collective.check_axis(result, given.axis)] *= size
    return tuple(lengths)


def _fill(value: np.ndarray | None, received: Any, out: np.ndarray, rows: Any) -> None:
    out[...] = value


def _scalar_maker(form: int) -> Callable[[np.ndarray], Any]:
    return np.ndarray.item if form == PYTHON_SCALAR else itemgetter(())
