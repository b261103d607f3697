"""The records that tell compiled code how to run a collective. See `records` for their form."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .records import _record

WORKSPACE, FALLBACK, IN_TURN, FINISHED, RESUME, COMPLETE, FAILED, MOST_BYTES = range(8)
KEYS, PREPARED, HISTORY, SHAPES, ADAPTERS, COUNTS, ROWS = range(8, 15)
"""The items of the tuple that `dispatch` is bound to."""
PYTHON_ARGUMENTS, ARGUMENTS = 11, 13
"""How many fields of an `Invocation` are those of `dispatch.Arguments`, and how many are given."""
IN_ONE_STEP, IN_SLICES, UP_THE_TREE, THROUGH_SLOTS = range(4)
"""A `Plan`'s algorithms for private arrays, each a compiled function of that name."""
SIZE_CLASSES = 128
"""One for each power of two, and one for the lengths between it and the next."""


class PlanTable(NamedTuple):
    """How a backend runs one collective, dtype, reduction and root at any length."""

    plans: list[np.ndarray | None]
    """By size class, the `Plan` that `plan_for` last gave."""
    plan_for: Callable[[int], np.ndarray]
    """The `Plan` for the parts at hand, given the longest of all ranks'."""


@_record
class Plan(ctypes.Structure):
    """A collective call."""

    signature: int
    program: int
    """Unless 0, a `programs.Program` that stands for all the fields below."""
    block: int
    parts: int
    """One `Part` for each rank."""
    x_pieces: int
    """Unless 0, the parts are interleaved: in `x` each has so many pieces, `x_stride` apart."""
    x_stride: int
    out_pieces: int
    out_stride: int
    root: int
    via: int
    traffic: int
    chunk: int
    to_root: int
    whole: int
    """Whether it reduces the whole input, as allreduce and reduce do."""
    algorithm: int
    splits: int
    """Whether each peer gets a different part of the input."""
    overwrites: int
    """Whether, in place, it overwrites input that is meant for other ranks."""
    large: int
    """Whether the ranks first announce their arrays and settle on a method."""
    methods: int
    """A bit for each method that may run it."""
    timings: int
    """Each method's cost for calls like it, and then how many of those there have been."""
    trial: int
    """For how many calls in a row a method is tried."""
    operands: int
    """How many ranks, from the first, it reduces."""
    pair: int
    """The kernel that reduces two ranks' values to the result, or 0 for a plain move."""
    inner: int
    last: int
    """Like `inner`, a kernel on accumulators, but for the last pair."""
    widen: int
    narrow: int
    shift: int
    """The binary logarithm of the size of one real value."""


@_record
class Part(ctypes.Structure):
    """What this rank has for one peer, and gets from it."""

    send_start: int
    send_bytes: int
    receive_start: int
    receive_bytes: int


@_record
class Announcement(ctypes.Structure):
    """What a rank tells a peer ahead of a large call. It fits beside the ready flag."""

    address: int
    """Of the input that is meant for the peer."""
    x_region: int
    x_offset: int
    out_region: int
    out_offset: int
    vote: int


@_record
class Region(ctypes.Structure):
    """The mapping behind a `comm.empty` array."""

    start: int
    stop: int
    name: int


@_record
class Workspace(ctypes.Structure):
    """Where a ring's dispatcher works out a call. The arrays are as `routing` names them."""

    host: int
    rank: int
    size: int
    busy: int
    x_pieces: int
    x_stride: int
    out_pieces: int
    out_stride: int
    shape: int
    result: int
    counts: int
    rows: int
    told: int
    heard: int
    parts: int
    routed: int
    """Unless 0, stands for the call that `result`, `rows`, `parts` and `block` are those of."""
    block: int
    dtype: int
    dtype_hash: int
    """That of `dtype`, the last call's. If it is stale the look-up fails, which forgets it."""
    announced: int
    """The signature of a kind of call and the shape of its input, as the root last told them."""
    new_array: int
    """NumPy's PyArray_NewFromDescr."""
    text: int
    true: int
    exception: int


@_record
class Invocation(ctypes.Structure):
    """One call: its ARGUMENTS, and what is made of those."""

    collective: int
    x: int
    out: int
    op: int
    root: int
    axis: int
    concat_axis: int
    like: int
    counts: int
    return_counts: int
    expected: int
    sent_at: int
    received_at: int
    """Like `sent_at` for `x`, None or a list of where each rank's block starts, in elements from
    the start of `out`. Python cannot run such a call."""
    owner: int
    """The tuple that the entry is bound to."""
    prepared: int
    source: int
    target: int
    """Like `source` for `x`, a NumPy view of `out`, or None."""
    sent: int
    received: int
    """Like `sent`, the flat array that the backend works on, or 0. Each of these four holds a
    reference only if it is not the one before it."""
    blind_key: int
    """Unless 0, the key of a call in which this rank has no array."""
    is_early: int
    """Whether it may not wait: it is asynchronous, and not all ranks are known to be in it."""
    has_met: int
    is_bad: int
