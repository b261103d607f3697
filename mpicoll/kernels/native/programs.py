"""Records for a collective that is spelled out as a list of steps, some of which call MPI.

The `twolevel` backend writes such programs, and compiled.interpreter runs them.
"""

import ctypes

from .records import WORD, _record

COPY, APPLY, SEND, RECEIVE, FINISH, STAMP, CHECK, SIGNAL, AWAIT, GUARD = range(10)
"""What a step does, with its places in order:

COPY            source, target
APPLY           left, right, target, second target; `subject` is a kernel
SEND, RECEIVE   data, requests; `subject` is the peer's MPI rank, and `detail` the tag
FINISH          requests
STAMP, CHECK    a note, of the signature and of whether all heard so far have brought it
SIGNAL, AWAIT   a shared word that counts the beats a rank has reached
GUARD           none. It ends the call if a rank of the host has left it, and may reuse its array.
"""
NOTE_BYTES = 2 * WORD
PLACES = 4
ABSOLUTE, IN_X, IN_OUT = range(3)
EVERY_BEAT = -1
ONE, BLOCK, IN_PLACE, CHUNKS, BEATS, HEAD_WORDS = range(6)
"""A program's first words: 1, the call's `Plan.block`, whether `out` is `x`, and two counts.
Then comes one for each rank of the host: in a `mapped` program, the address of its `x`."""
UNBOUND = -1
"""BLOCK, before the first call."""


@_record
class Network(ctypes.Structure):
    """A ring's way to MPI's C functions. A handle, be it an int or a pointer, fits a word."""

    isend: int
    irecv: int
    test: int
    iprobe: int
    communicator: int
    byte: int
    rank: int
    tag: int
    status: int
    done: int
    error: int
    complain: int
    """A callable that raises `error`."""
    relay: int
    """Unless 0, a callable that makes the call whose function and arguments lie at `pending`."""
    pending: int
    beat: int
    unfinished: int
    messages_sent: int
    bytes_sent: int


@_record
class Program(ctypes.Structure):
    """Steps that each chunk passes through. At beat b, those of phase p work on chunk b - p."""

    network: int
    before: int
    """A program that runs first, or 0."""
    words: int
    steps: int
    """They lie among its words."""
    length: int
    terms: int
    """Taken in order, these fill in the words that depend on the call's lengths."""
    term_count: int
    varies: int
    """Whether those may differ between calls that have the same block."""
    mapped: int
    """Unless 0, what runs instead if the host's inputs all lie in one `comm.empty` mapping."""
    origins: int
    """Where the host's first rank names the mapping of its `x`, and then the offset in that."""
    origin_stride: int


@_record
class Term(ctypes.Structure):
    """Adds `factor` times a word to a total. All but `factor` index a program's words."""

    factor: int
    source: int
    """If negative, it is word `~source` of `Plan.parts`."""
    target: int
    """Unless 0, the total ends here, and goes to this word."""
    divisor: int
    """The word that the total is first divided by."""


@_record
class Step(ctypes.Structure):
    """It covers `scale * min(width, limit - chunk * stride)` units. Its `Location`s follow it."""

    action: int
    phase: int
    subject: int
    detail: int
    width: int
    limit: int
    stride: int
    scale: int
    longest: int
    """The most bytes in one message. Each has its own request, a word after the last."""


@_record
class Location(ctypes.Structure):
    """The address `base + offset + chunk % period * stride`."""

    base: int
    offset: int
    stride: int
    period: int
