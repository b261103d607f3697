"""A quick second try for a reduction or gather of an int on some ranks and a float on the others.

A rank with nothing to add has `sum([])`, which is 0, so loops do this. Comparing requests would
settle it too, but takes over ten times as long.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from .. import reductions
from ..collectives import Collective
from ..transport.cores import MISS
from ..transport.ring import Ring
from ..transport.state import CALLS, DISAGREED
from .arguments import Arguments
from .composites import step

_FLOATS = np.dtype(np.float64), np.dtype(np.float32)
_ON_FLOATS = "sum", "prod", "max", "min"


class Promotion:
    """The ints take the dtype that they last had to. Had all ranks ints, the first try would have
    agreed. So if the second does, some rank really has that dtype."""

    def __init__(
        self, ring: Ring, run_cached: Callable[..., Any], prepare: Callable[[Arguments], object]
    ) -> None:
        self._state, self._run_cached, self._prepare = ring.state, run_cached, prepare
        self._dtype: np.dtype[Any] = _FLOATS[0]
        self.converted: np.ndarray | None = None
        """The last of Python's numbers that had to take the other ranks' dtype."""

    def convert(self, number: Any, dtype: np.dtype[Any]) -> np.ndarray:
        self.converted = np.array(number, dtype)
        self._dtype = dtype if dtype in _FLOATS else self._dtype
        return self.converted

    def retry(self, given: Arguments) -> Any:
        """For a call in which compiled code has met the ranks in vain: its result, or MISS."""
        collective, x, out, op, *options = given.by_value()
        is_gather = collective.joins and not (collective.splits or collective.uneven)
        if not (collective.reduces or is_gather) or getattr(x, "ndim", None):
            return MISS
        if is_int := type(x) is int:
            # Beyond int64, ints can disagree among themselves.
            if out is not None or x.bit_length() > 63:
                return MISS
            if not (is_gather or reductions.name_of(op) in _ON_FLOATS):
                return MISS
            x = np.array(x, self._dtype)
        arguments: Any = _second_try(collective), x, out, op, *options
        state = self._state
        state[CALLS], state[DISAGREED] = state[CALLS] - 1, 0  # It is still the same call.
        if (result := self._run_cached(*arguments)) is MISS and not state[DISAGREED]:
            self._prepare(Arguments(*arguments))
            result = self._run_cached(*arguments)
        if result is MISS or is_gather or not is_int:
            return result
        self.converted = x
        return None if result is None else result.item()


@lru_cache(maxsize=256)
def _second_try(collective: Collective) -> Collective:
    return step(collective, f"{collective.name} of ints and floats")
