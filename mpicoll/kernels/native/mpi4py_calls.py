"""The records with which compiled code reads the arguments of one of mpi4py's collectives."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...transport.cores import MISS
from . import library, tensors
from .records import _record, words_of

DTYPE, ITEMSIZE = SUBJECT, REDUCTIONS = range(2)
"""The items of a row of `Reader.elements`, and of one of `Reader.operators`."""
_CONSTANTS = {"none": None, "true": True, "zero": 0, "miss": MISS, "exception": Exception}
_CONSTANTS |= {"list": list, "tuple": tuple, "ndarray": np.ndarray, "nbytes": "nbytes", "text": str}


@_record
class Reader(ctypes.Structure):
    """One method of one communicator. `mpi.shortcuts` says what the objects are."""

    rank: int
    size: int
    buffers: int
    """How many of the arguments, from the first, are buffers."""
    counts_at: int
    op_at: int
    root_at: int
    """Like the two before, the place of an argument, or 0."""
    from_root: int
    to_root: int
    splits: int
    joins: int
    uneven: int
    has_types: int
    """Whether a buffer comes with a datatype for each rank."""
    drops_result: int
    always_votes: int
    blocks: int
    subject: int
    """Its part of a ballot."""
    handle_offset: int
    handle_mask: int
    """Like the one before, how to find the MPI handle in a datatype or an operator."""
    collective: int
    run: int
    run_displaced: int
    """Unless 0, like `run` for blocks that lie anywhere. It gives MISS in place of using Python."""
    vote: int
    tally: int
    ballot: int
    ballots: int
    allgather: int
    unanimous: int
    done: int
    runners: int
    handle: int
    in_place: int
    datatype_type: int
    op_type: int
    datatypes: int
    operators: int
    codes: int
    byte: int
    elements: int
    viewers: int
    none: int
    true: int
    zero: int
    miss: int
    exception: int
    list: int
    tuple: int
    ndarray: int
    nbytes: int
    text: int
    new_array: int
    set_base: int
    last_datatype: int
    its_element: int
    last_operator: int
    its_row: int
    last_element: int
    last_reduced: int
    its_reduction: int
    """These seven save looking up again what the last call did."""


@_record
class Spec(ctypes.Structure):
    """A buffer specification. Unlike in other records, lengths and offsets count elements."""

    array: int
    count: int
    displacement: int
    """Like the two before, an object of the specification."""
    element: int
    """A dtype and its size, as `Reader.elements` has them."""
    datatypes: int
    """Unless 0, a tuple with one for each rank. The elements are then bytes."""
    is_known: int
    """Whether the specification has a form that compiled code reads."""
    is_derived: int
    itemsize: int
    """0 until the array has been found."""
    room: int
    """The bytes of the whole array."""
    start: int
    length: int
    own_start: int
    own_length: int
    """Of this rank's block, if there is one for each rank, and else of the whole."""
    counts: int
    """A list of the blocks' lengths, or 0 if they are equal."""
    places: int
    """A list of where they start, or 0 if they lie in order with no gaps."""


class Words(ctypes.Structure):
    """Room for the arguments of a call, or for a count and so many references."""

    _fields_ = [(f"word{n}", ctypes.c_int64) for n in range(32)]


def bind(numbers: Mapping[str, int], objects: Mapping[str, Any]) -> Callable[..., Any]:
    """The compiled function for the `Reader` with these fields."""
    objects = {**objects, **_CONSTANTS}
    reader = Reader(**numbers, **{name: id(value) for name, value in objects.items()})
    reader.last_datatype = reader.last_operator = -1
    reader.new_array = tensors.numpy_function(tensors.NEW_FROM_DESCR)
    reader.set_base = tensors.numpy_function(tensors.SET_BASE)
    bound: Callable[..., Any] = library.load().bind("call_for_mpi4py", (words_of(reader), objects))
    return bound
