"""A drill: one random call on arrays, to be made again and again with other values."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from math import prod
from random import Random
from typing import Any

import numpy as np

from ...collectives import Shape
from ...communicator import Communicator
from ...conformance.cases import CALLS, DTYPES, MANY, Case, Setting
from ...conformance.compare import Fault, difference
from ...conformance.tolerance import same_but_for_nan_payloads
from ...conformance.trial import pieces_of, start_call
from ...dtypes import COMPLEXES, FLOATS, REDUCTIONS

_VARIANTS = 3
_SIZES = (1 << 10, 64 << 10, None)
_SIZE_WEIGHTS = (80, 19, 1)


def random_case(random: Random, ranks: int, most_bytes: int) -> Case:
    """A call that moves at most about `most_bytes` into or out of each of `ranks` ranks."""
    case = Case(random.choice(CALLS), root=random.randrange(ranks))
    collective, op = case.collective, random.choice(list(REDUCTIONS))
    allowed = [
        n for n, dtype in DTYPES.items() if not collective.reduces or dtype in REDUCTIONS[op]
    ]
    dtype = random.choice(allowed)
    top = min(random.choices(_SIZES, _SIZE_WEIGHTS)[0] or most_bytes, most_bytes)
    nbytes = top / 64 ** random.random() / (ranks if collective.splits or collective.joins else 1)
    columns = random.choice((1, 1, 3))
    rows = int(nbytes / DTYPES[dtype].itemsize / columns)
    return replace(
        case,
        dtype=dtype,
        op=op,
        shape=(rows,) if columns == 1 else (rows, columns),
        axis=random.randrange(2) if columns > 1 and collective.takes_axis else 0,
        layout=random.choice(("contiguous", "contiguous", "contiguous", "strided")),
        out=random.choice(("given", "new", "in-place")),
        memory=random.choice(("private", "private", "shared")),
    )


class Drill:
    """Making it is collective. Its inputs and their results are worked out once."""

    def __init__(self, case: Case, comm: Communicator, seed: int) -> None:
        self.case, self.comm = case, comm
        self._blocking = setting = Setting(case, comm.size, seed)
        self._queued = copy(setting)
        self._queued.case = replace(case, mode="async")
        self._inputs = [setting.values(comm.rank, n) for n in range(_VARIANTS)]
        self._results = [setting.serial_result(comm.rank, n) for n in range(_VARIANTS)]
        self._variant = 0
        self._wait: Callable[[], Any] | None = None
        self._x = self._out = None
        if case.call != "barrier":
            self._x = self._array(setting.input_shape)
            self._out = None if case.out == "new" else self._array(setting.result_shape)
        # An asynchronous send would still be reading what its receive writes.
        in_place = case.out == "in-place" and case.call != "send"
        shapes = [() if array is None else array.shape for array in (self._x, self._out)]
        if in_place and shapes[0] == shapes[1] != ():
            self._out = self._x
        self._arguments = [
            pieces_of(array) if case.call == MANY and array is not None else array
            for array in (self._x, self._out)
        ]

    def start(self, asynchronous: bool, step: int) -> None:
        """Make the call, with values that are not the last call's. `step` is equal on all ranks."""
        self._variant = (self._variant + 1 + step % (_VARIANTS - 1)) % _VARIANTS
        if self._x is not None:
            self._x[...] = self._inputs[self._variant]
        setting = self._queued if asynchronous else self._blocking
        x, out = self._arguments
        self._wait = start_call(setting, self.comm, x, out, None)

    def finish(self) -> Fault | None:
        """Wait for the call, if one is under way, and check its result and its input."""
        if self._wait is None:
            return None
        found, self._wait = self._wait(), None
        if self._out is not None:
            found = self._out
        elif self.case.call == MANY:
            found = np.concatenate(found)
        fault = _compare(found, self._results[self._variant], "are wrong")
        if fault or self._x is None or self._x is self._out:
            return fault
        return _compare(self._x, self._inputs[self._variant], "of the input changed")

    def _array(self, shape_of: Callable[[int], Shape | None]) -> np.ndarray | None:
        shapes = [shape_of(rank) for rank in range(self.comm.size)]
        stride = 2 if self.case.layout == "strided" else 1
        # All ranks must ask comm.empty for the same length.
        longest = stride * max((prod(shape) for shape in shapes if shape is not None), default=0)
        allocate = self.comm.empty if self.case.memory == "shared" else np.zeros
        storage = allocate(longest, self._blocking.dtype)
        shape = shapes[self.comm.rank]
        return None if shape is None else storage[::stride][: prod(shape)].reshape(shape)


def _compare(found: Any, expected: Any, how: str) -> Fault | None:
    if found is not None and expected is not None:
        alike = found.shape == expected.shape and found.dtype == expected.dtype
        if alike and found.tobytes() == expected.tobytes():
            return None
    has_nan = expected is not None and expected.dtype in (*FLOATS, *COMPLEXES)
    return difference(found, expected, same_but_for_nan_payloads if has_nan else None, how)
