"""A call as the record that compiled code runs, with its algorithm and chunk size chosen."""

import ctypes
from functools import cache

import numpy as np

from ... import dtypes
from ...backend import Call
from ...collectives import Collective
from ...settings import Settings
from ..native import kernel_names, library
from ..native.backend import LARGE_BYTES, parts_of
from ..native.geometry import lay_out
from ..native.records import (
    BOARD,
    BOTH_WAYS,
    HEADER,
    HEADER_PAYLOAD,
    LANE,
    LINE,
    METHODS,
    ONE_WAY,
    PULLED,
    STAGED,
    STREAMED,
    TILE_BYTES,
)
from ..native.schedules import IN_ONE_STEP, IN_SLICES, THROUGH_SLOTS, UP_THE_TREE, Plan
from ..native.segment import meeting_tree

_PULLED_BYTES = 128 << 10
_MOST_PULLERS = 8
"""More ranks that read one array through the kernel only queue for the locks of its pages."""
_STREAMED_BYTES = 8 << 20
_CHUNK_BYTES = 64 << 10
_SHORT_CHUNK_BYTES = 32 << 10
"""Faster where a rank is idle until its first chunk comes, or copies its own block meanwhile."""
_LONG_CHUNK_BYTES = 256 << 10
"""Faster, once a call has enough of them that the wait for the first one hardly counts."""
_STEP_BYTES = 512 << 10
"""For all of a rank's lanes in one step, to stay in its cache."""
_REDUNDANT_BYTES = 32 << 10
"""The most that a rank reduces for itself, where sharing the work would take one more step."""
_HALF_COST = 2
"""How much longer the half types take to reduce."""
_CROWDED_FACTOR = 4
"""With more ranks than cores a step costs context switches, so fewer and larger ones pay."""
_OVERWRITING = ("allreduce", "scan", "exscan", "alltoall", "alltoallv")
_PLAN_WORDS = len(Plan._fields_)


class SegmentPlanner:
    def __init__(self, rank: int, size: int, settings: Settings, is_crowded: bool) -> None:
        self._rank, self._size, self._settings = rank, size, settings
        self._geometry = lay_out(size, settings.chunk)
        self._has_tree = bool(meeting_tree(size, settings.radix, is_crowded).radix)
        self._scale = _CROWDED_FACTOR if is_crowded else 1
        self._timings: dict[tuple[str, int], np.ndarray] = {}

    def plan(self, call: Call) -> np.ndarray:
        """The `Plan` for `call` and all of its size class, followed by the parts of `call`."""
        words = np.array([0] * _PLAN_WORDS + parts_of(call), np.int64)
        plan, nbytes = Plan.from_buffer(words.data), call.block * call.dtype.itemsize
        plan.parts = ctypes.addressof(plan) + ctypes.sizeof(plan)
        plan.signature, plan.root = call.signature, call.root
        # Every choice is made for the longest block of the class.
        plan.block = max(nbytes, 1) if nbytes.bit_count() < 2 else (1 << nbytes.bit_length()) - 1
        self._choose(plan, call)
        plan.block = nbytes
        return words

    def _threshold(self, usual: int, chunks: int) -> int:
        """`usual`, or so many chunks where tests have shrunk those."""
        return chunks * self._settings.chunk(usual // chunks)

    def _choose(self, plan: Plan, call: Call) -> None:
        collective = call.collective
        plan.to_root, plan.splits = collective.to_root, collective.splits
        plan.overwrites = collective.name in _OVERWRITING
        if self._size == 1:
            plan.chunk = plan.block
            return
        if call.reduction is not None:
            plan.whole = collective.name in ("allreduce", "reduce")
            plan.operands = len(collective.sources(self._rank, self._size, self._rank))
            kernels = _kernels(call.dtype, call.reduction)
            plan.pair, plan.inner, plan.last, plan.shift, plan.widen, plan.narrow = kernels
        plan.large = plan.block >= self._threshold(LARGE_BYTES, 4)
        plan.algorithm = self._algorithm(plan, collective)
        self._choose_route(plan, collective)
        if plan.large:
            self._allow_methods(plan, call)

    def _algorithm(self, plan: Plan, collective: Collective) -> int:
        size, cost = self._size, _HALF_COST if plan.widen else 1
        if plan.whole and self._has_tree and plan.block <= self._threshold(TILE_BYTES, 2):
            return UP_THE_TREE
        most = self._threshold(_REDUNDANT_BYTES * self._scale // cost, 2)
        is_long = plan.block * (size - 1) > most
        # Of two ranks, one reduces to the root while the other is already copying the next chunk.
        if plan.whole and is_long and (size > 2 or not plan.to_root):
            return IN_SLICES
        if collective.name == "broadcast" and plan.large and size > 2:
            return THROUGH_SLOTS
        return IN_ONE_STEP

    def _choose_route(self, plan: Plan, collective: Collective) -> None:
        same_for_all = not (collective.splits or collective.to_root)
        size, geometry = self._size, self._geometry
        if plan.algorithm == IN_SLICES:
            plan.via, capacity = BOARD if size > 2 else LANE, geometry.lane_bytes
        elif plan.block <= HEADER_PAYLOAD and (same_for_all or size == 2):
            plan.via, capacity = HEADER, LINE
        elif same_for_all and size > 2:
            plan.via, capacity = BOARD, geometry.board_bytes
        else:
            plan.via, capacity = LANE, geometry.lane_bytes
        is_mutual = plan.algorithm == IN_SLICES or not (
            collective.rooted or collective.prefix is not None
        )
        plan.traffic = BOTH_WAYS if is_mutual else ONE_WAY
        if plan.block > 2 * _LONG_CHUNK_BYTES:
            usual = _LONG_CHUNK_BYTES
        elif collective.joins or (collective.rooted and plan.block <= _CHUNK_BYTES):
            usual = _SHORT_CHUNK_BYTES
        else:
            usual = _CHUNK_BYTES
        chunk = max(min(usual, _STEP_BYTES // (size - 1)), _SHORT_CHUNK_BYTES) & -LINE
        plan.chunk = min(chunk * self._scale, capacity)

    def _allow_methods(self, plan: Plan, call: Call) -> None:
        plan.methods = 1 << STAGED
        result_bytes = plan.block * (self._size if call.collective.joins else 1)
        exceeds_cache = result_bytes >= self._threshold(_STREAMED_BYTES, 16)
        # Within the cache, a method's first call pays for what the last method left there.
        plan.trial = 1 if exceeds_cache else 3
        if exceeds_cache and (plan.algorithm == IN_SLICES or not plan.pair):
            plan.methods |= 1 << STREAMED
        contends = plan.algorithm == THROUGH_SLOTS and self._size > _MOST_PULLERS
        if not (plan.pair or contends) and plan.block >= self._threshold(_PULLED_BYTES, 8):
            plan.methods |= 1 << PULLED
        kind = (call.collective.name, plan.block.bit_length())
        if kind not in self._timings:
            self._timings[kind] = np.zeros(METHODS + 1, np.int64)
        plan.timings = self._timings[kind].ctypes.data


@cache
def _kernels(dtype: dtypes.DType, reduction: str) -> tuple[int, ...]:
    """A `Plan`'s pair, inner, last, shift, widen and narrow."""
    address, wide = library.load().kernel, dtypes.accumulator(dtype)
    pair = kernel_names.reducing(dtype, reduction)
    inner = kernel_names.reducing(wide, "sum" if reduction == "avg" else reduction)
    last = kernel_names.reducing(wide, reduction)
    conversions = (0, 0) if wide == dtype else map(address, kernel_names.conversions(dtype))
    return *map(address, (pair, inner, last)), pair.source.itemsize.bit_length() - 1, *conversions
