"""Calls that are several collectives with local work between them.

Their steps meet no other call, and a rank whose local work fails takes its place in the next step
with the error. Device arrays are staged on the host.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from .. import arrays, dtypes
from ..arrays import CPU, Operand
from ..collectives import Collective
from ..errors import MpicollError
from ..kernels.strings import Carrier
from ..transport.ring import Ring


class Runner(Protocol):
    ring: Ring
    run: Callable[..., Any]

    @property
    def carry(self) -> Carrier: ...

    def reject(self, name: str, error: Exception) -> Any: ...


@lru_cache(maxsize=256)
def step(collective: Collective, name: str) -> Collective:
    return (collective.runs_as or collective).step_of(
        name, private=True, uneven=collective.uneven, joins=collective.joins
    )


def stay_in_step(ring: Ring, shared_errors: int, error: BaseException) -> None:
    """Break the ring if only this rank knows of `error`, which ends a call that began when the
    ring had so many `shared_errors`. A signal's handler can raise between any two steps."""
    is_known = ring.shared_errors != shared_errors or isinstance(error, MpicollError)
    if not (is_known and isinstance(error, Exception)):
        ring.give_up(error)


class Steps:
    """The context of one composite call."""

    _is_over = False

    def __init__(self, engine: Runner, name: str) -> None:
        self.engine, self.name, ring = engine, name, engine.ring
        self.rank, self.size, self._shared_errors = ring.rank, ring.size, ring.shared_errors

    def __enter__(self) -> "Steps":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not self._is_over:
            stay_in_step(self.engine.ring, self._shared_errors, error)

    def finish(self, work: Callable[[Any], Any], result: Any) -> Any:
        """Do `work` on the last step's `result`. If that fails, no other rank is concerned."""
        self._is_over = True
        return work(result)

    def locally(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do `work`, which another step must follow."""
        try:
            return work(*arguments)
        except Exception as error:
            self.engine.reject(self.name, error)

    def run(self, collective: Collective, *arguments: Any) -> Any:
        return self.engine.run(step(collective, self.name), *arguments)

    def carry(self, collective: Collective, data: bytes, root: int) -> Any:
        return self.engine.carry(step(collective, self.name), data, root, None)


def on_host(operand: Operand) -> np.ndarray:
    data = operand.data if operand.device == CPU else operand.memory.to_host(operand.data)
    return np.asarray(data, dtypes.native(data.dtype))


def delivered(result: np.ndarray, model: Operand, target: Operand | None, out: Any) -> Any:
    """A result on the host, in `out` or in the type of `model`."""
    if target is not None:
        target.memory.copy(target.data, result)
        return out
    placed = result if model.device == CPU else model.memory.from_host(result)
    return arrays.present(placed, model, model.form)
