"""Records for a collective that is spelled out as a list of steps, some of which call MPI.

The `twolevel` backend writes such programs, and compiled.interpreter runs them.
"""

import ctypes

from .records import WORD, _record

COPY, APPLY, SEND, RECEIVE, FINISH, STAMP, CHECK, SIGNAL, AWAIT = range(9)
"""What a step does, with its places in order:

COPY            source, target
APPLY           left, right, target, second target; `subject` is a kernel
SEND, RECEIVE   data, request; `subject` is the peer's MPI rank, and `detail` the tag
FINISH          request
STAMP, CHECK    a note, of the signature and of whether all heard so far have brought it
SIGNAL, AWAIT   a shared word that counts the beats a rank has reached
"""
NOTE_BYTES = 2 * WORD
PLACES = 4
ABSOLUTE, IN_X, IN_OUT = range(3)
EVERY_BEAT = -1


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
    steps: int
    length: int
    chunks: int
    beats: int


@_record
class Step(ctypes.Structure):
    """It covers `scale * min(width, limit - chunk * stride)` units. Its `Place`s follow it."""

    action: int
    phase: int
    subject: int
    detail: int
    width: int
    limit: int
    stride: int
    scale: int


@_record
class Place(ctypes.Structure):
    """The address `base + offset + chunk % period * stride`."""

    base: int
    offset: int
    stride: int
    period: int
