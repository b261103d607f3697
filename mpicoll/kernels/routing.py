"""What a call's lengths decide: its signature, and which parts of its arrays go to which rank.

These functions run as they are for the Python path, and are compiled for the native one. So they
use nothing but integers, a `Routing` and sequences of words, which they fill in.
"""

import ctypes
from collections.abc import MutableSequence

from ..transport.state import NO_PLAN
from .native.records import _record

Words = MutableSequence[int]

NO_AXIS = ABSENT = -1
SEND_START, SEND_LENGTH, RECEIVE_START, RECEIVE_LENGTH, PART_WORDS = range(5)
"""What this rank has for one peer, and gets from it."""
_COUNT, _EXTENT, _LONGEST, _DIGEST, NOTE_WORDS = range(5)
"""What a rank tells one peer in an uneven call: the lengths of the peer's block along the two axes,
the largest product of those among all of its blocks, and a hash of all its counts."""
COUNTS_STAGE = 4
"""Changes a signature, for the meeting in which the ranks exchange notes."""
FORTRAN_ORDER = 8
"""Changes a signature, for a call that runs on its arrays' transposes."""

_MASK = (1 << 63) - 1
_ODD_MULTIPLIER = 0x1E3779B97F4A7C15
_FARTHEST = 1 << 28
NO_OPTION = _FARTHEST - 1


@_record
class Routing(ctypes.Structure):
    """One rank's part in a kind of call, whatever its lengths."""

    signature: int
    rank: int
    size: int
    root: int
    ndim: int
    itemsize: int
    split: int
    join: int
    """Like `split`, an axis or NO_AXIS."""
    varying: int
    """The axis in whose length the ranks' inputs may differ."""
    first_source: int
    sources_end: int
    first_destination: int
    destinations_end: int
    from_root: int
    has_input: int
    has_result: int
    uneven: int
    shares_counts: int
    """Whether all ranks must give the same counts."""
    exchanges: int
    """Whether the ranks first tell each other their lengths."""
    checks_counts: int
    """Whether this rank has counts that must be the root's."""
    fills_in_place: int
    """Whether results may be written straight to a contiguous `out`."""
    has_gaps: int
    """Whether some of an element's bytes belong to no field."""
    keeps_c_order: int
    """Whether the ranks have disagreed in a call that this one offered to run in Fortran's."""
    interleaves: int
    """Whether the backend takes blocks along a later axis where they lie."""
    longest: int
    """Unless 0, the bytes in a block beyond which the call goes in tiles."""
    largest: int
    """Unless 0, the input is a Python int, and none beyond this may be reduced as an int64."""


def times(left: int, right: int) -> int:
    """A product of which only the low 63 bits are used, so that it may wrap round."""
    return left * right


def mix(state: int, value: int) -> int:
    """One step of a hash."""
    product = times(state ^ value, _ODD_MULTIPLIER) & _MASK
    return product ^ (product >> 31)


def _bounded(option: int) -> int:
    return max(-_FARTHEST, min(option, _FARTHEST))


def options_key(collective: int, op: int, root: int, axis: int, concat_axis: int) -> int:
    """A hash of a call's options."""
    axes = _bounded(axis) * 4 * _FARTHEST + _bounded(concat_axis)
    return mix(mix(collective, 0), op) ^ mix(mix(_bounded(root), 1 << 40), axes)


def call_key(options: int, dtype: int, ndim: int, form: int, has_x: int, has_counts: int) -> int:
    """Where the plan cache keeps a kind of call. `dtype` is a hash, which several may share."""
    return mix(mix(options, dtype), ndim << 8 | form << 2 | has_x << 1 | has_counts)


def sign(routing: Routing, shape: Words, counts: Words, has_counts: int) -> int:
    """The call's signature, or NO_PLAN if its lengths do not fit. Fills in default `counts`."""
    signature, size = routing.signature, routing.size
    for axis in range(routing.ndim):
        if axis != routing.varying:
            signature = mix(signature, shape[axis])
    if routing.split != NO_AXIS:
        left = length = shape[routing.split]
        share, extra = length // size, length % size
        for peer in range(size):
            if not has_counts:
                counts[peer] = share + (peer < extra)
            if counts[peer] < 0 or (routing.has_input and counts[peer] > left):
                return NO_PLAN
            left -= counts[peer]
            if routing.shares_counts:
                signature = mix(signature, counts[peer])
        if (routing.has_input and left) or (extra and not routing.uneven):
            return NO_PLAN
    return signature | 2


def tell(routing: Routing, shape: Words, counts: Words, told: Words, heard: Words) -> None:
    """Write a note for each rank. Where the ranks exchange none, also those that they would."""
    size, splits = routing.size, routing.split != NO_AXIS
    extent = shape[routing.join] if NO_AXIS != routing.join != routing.split else 1
    longest = digest = 0
    for peer in range(size):
        count = counts[peer] if splits else 1
        told[peer * NOTE_WORDS + _COUNT] = count
        longest = max(longest, count * extent)
        if routing.from_root and routing.uneven:
            digest = mix(digest + 1, count)
    for peer in range(size):
        note = peer * NOTE_WORDS
        told[note + _EXTENT] = heard[note + _EXTENT] = extent
        told[note + _LONGEST] = heard[note + _LONGEST] = longest
        told[note + _DIGEST] = heard[note + _DIGEST] = digest
        heard[note + _COUNT] = told[routing.rank * NOTE_WORDS + _COUNT]


def measure(routing: Routing, shape: Words, heard: Words, rows: Words, result: Words) -> None:
    """Fill in the shape of the result, and the rows that each rank has for it."""
    for axis in range(routing.ndim):
        result[axis] = shape[axis]
    length = 0
    for peer in range(routing.size):
        field = _EXTENT if NO_AXIS != routing.join != routing.split else _COUNT
        sends = peer == routing.root or not routing.from_root
        rows[peer] = heard[peer * NOTE_WORDS + field] if sends else 0
        length += rows[peer]
    if routing.split != NO_AXIS:
        result[routing.split] = heard[routing.root * NOTE_WORDS + _COUNT]
    if routing.join != NO_AXIS:
        result[routing.join] = length


def route(
    routing: Routing, shape: Words, told: Words, heard: Words, unit: int, parts: Words
) -> int:
    """Fill in `parts`, in which an element takes `unit`. Returns the longest among all ranks.

    That is ABSENT if this rank's counts are not the root's.
    """
    if routing.checks_counts and told[_DIGEST] != heard[routing.root * NOTE_WORDS + _DIGEST]:
        return ABSENT
    for axis in range(routing.ndim):
        if axis != routing.split and axis != routing.join:
            unit *= shape[axis]
    longest = sent = received = 0
    for peer in range(routing.size):
        note, part = peer * NOTE_WORDS, peer * PART_WORDS
        if peer == routing.root or not routing.from_root:
            longest = max(longest, heard[note + _LONGEST])
        is_wanted = routing.first_destination <= peer < routing.destinations_end
        length = unit * told[note + _COUNT] * told[note + _EXTENT] * is_wanted
        parts[part + SEND_START], parts[part + SEND_LENGTH] = sent * is_wanted, length
        sent += length * (routing.split != NO_AXIS)
        is_wanted = routing.first_source <= peer < routing.sources_end
        length = unit * heard[note + _COUNT] * heard[note + _EXTENT] * is_wanted
        parts[part + RECEIVE_START], parts[part + RECEIVE_LENGTH] = received * is_wanted, length
        received += length * (routing.join != NO_AXIS)
    return longest * unit


def runs_in_place(routing: Routing, parts: Words, unit: int, offset: int) -> bool:
    """Whether `out` may overlap `x` as it does, starting `offset` bytes after it.

    `unit` is the bytes in what `parts` count.
    """
    if routing.split > 0 or routing.join > 0:
        return False
    if routing.split != NO_AXIS and routing.join != NO_AXIS:
        # Each block that comes must land on the one that goes to the same rank.
        for peer in range(routing.size):
            part = peer * PART_WORDS
            if parts[part + SEND_LENGTH] != parts[part + RECEIVE_LENGTH]:
                return False
    own = routing.rank * PART_WORDS
    return offset == (parts[own + SEND_START] - parts[own + RECEIVE_START]) * unit


def size_class(nbytes: int) -> int:
    """Lengths that one plan serves: each power of two, and those between it and the next."""
    power, step = 0, 32
    while step:
        power += step if nbytes >> power >> step else 0
        step >>= 1
    return 2 * power + (nbytes & (nbytes - 1) != 0)
