"""Making a call on the memory of JAX's arrays, from the program's thread or from one of XLA's."""

import atexit
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np

from ..communicator import Communicator, by_id
from ..errors import MismatchError
from ..gradients.collective import CollectiveCall

_twins: dict[Communicator, Communicator] = {}

atexit.register(jax.effects_barrier)  # It runs before mpicoll's own handler closes the rings.


def twin_of(comm: Communicator) -> Communicator:
    """The ring that runs JAX's calls on `comm`. Collective the first time.

    JAX may still be running a function when the program makes its next call on `comm` itself.
    """
    if comm not in _twins:
        for closed in [each for each in _twins if by_id.get(each.ring_id) is not each]:
            jax.effects_barrier()
            _twins.pop(closed).close()
        _twins[comm] = comm.dup()
    return _twins[comm]


def view(address: int, array: Any) -> np.ndarray:
    """The memory at `address`, with the shape and dtype of `array`."""
    memory = (ctypes.c_char * (prod(array.shape) * array.dtype.itemsize)).from_address(address)
    return np.ndarray(array.shape, array.dtype, memory)


def prepared(
    call: CollectiveCall, order: int, xs: Sequence[np.ndarray], outs: Sequence[np.ndarray]
) -> Callable[[], Any]:
    """The function that fills `outs` from `xs`, for a derivative of that `order`."""
    call = replace(call, comm=twin_of(call.comm))
    for _ in range(order):  # So that a derivative on one rank never meets a value on another.
        call = call.with_trailing_axis()
        xs, outs = ([each[..., None] for each in arrays] for arrays in (xs, outs))
    run: Callable[[], Any]
    if len(xs) > 1:
        run = partial(call.comm.allreduce_many, list(xs), **call.keywords, out=list(outs))
    elif not call.has_result:
        run = partial(_without_result, call, xs, outs[0])
    elif call.collective.uneven:
        run = partial(call.run, xs, None, outs[0])
    else:
        x = xs[0] if call.reads_input else None
        run = partial(getattr(call.comm, call.name), x, **call.keywords, out=outs[0])
    return partial(_as_derivative, run) if order else run


def _without_result(call: CollectiveCall, xs: Sequence[np.ndarray], out: np.ndarray) -> None:
    call.run(xs, None)
    out.fill(0)


def _as_derivative(run: Callable[[], Any]) -> None:
    try:
        run()
    except MismatchError as error:
        error.add_note(
            "This rank's call is a derivative, which has a last axis of length 1 for each order. "
            "x must depend on what is differentiated on all ranks or on none."
        )
        raise
