"""The timing loop of `bench`, `check` and the benchmarks: statements take turns on all ranks."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import median
from textwrap import indent
from time import perf_counter
from typing import Any

import numpy as np

from ..communicator import Communicator

_LEAST_WARM_UP = 2
"""Calls in each of three rounds. Libraries map pages and try methods in their first few."""
_MOST_CALLS = 100_000

# As in timeit, the statement is compiled into the loop, where its names are local variables: no
# library pays for a wrapper. A generator keeps `y` between batches, so freeing a result is timed.
_LOOP = """
def loop(clock, {names}):
    batch = yield
    while True:
        start = clock()
        for {variable} in batch:
{statement}
        {finish}
        batch = yield clock() - start, y
"""


@dataclass(frozen=True)
class Schedule:
    """How much to measure."""

    repeats: int = 7
    repeat_seconds: float = 0.005
    calls: int | None = None
    """In each repeat; by default as many as fill `repeat_seconds`."""
    warmup: int | None = None
    spread: bool = False


@dataclass
class Timing:
    """What was measured of one statement, the same on all ranks."""

    statement: str
    samples: list[float] = field(default_factory=list)
    """Each repeat's seconds per call, on the slowest rank."""
    singles: list[float] = field(default_factory=list)
    """The seconds of calls that were timed alone, for `Schedule.spread`."""
    wrong: int | None = None
    """Wrong elements on all ranks, if they were counted."""

    @property
    def seconds(self) -> float:
        """The median of the repeats."""
        return median(self.samples)


class Contender:
    """A function to time, or a statement that uses `names` and may leave a result in `y`.

    Each call gives the variable `varying[0]` the next of the values `varying[1]`. Calls run in
    batches, or `alone`. `before` runs untimed ahead of each batch, and `finish` ends it.
    """

    def __init__(
        self,
        statement: str | Callable[[], object],
        names: Mapping[str, Any] = {},
        *,
        varying: tuple[str, Iterable[Any]] = ("_", [0]),
        before: Callable[[], object] = lambda: None,
        alone: bool = False,
        finish: str = "pass",
    ) -> None:
        names = {"y": None, "call": statement, **names}
        self.timing = Timing("call()" if callable(statement) else statement)
        self._values, self._before, self._alone = cycle(varying[1]), before, alone
        self._cost = float("inf")
        """The least that a call has taken, with its preparation."""
        parts = {"statement": indent(self.timing.statement, " " * 12), "finish": finish}
        scope: dict[str, Any] = {}
        exec(_LOOP.format(names=", ".join(names), variable=varying[0], **parts), scope)
        self._loop = scope["loop"](perf_counter, **names)
        next(self._loop)

    def take(self, calls: int) -> list[Any]:
        """The varying values of the next `calls` calls."""
        return list(islice(self._values, calls))

    def run(self, values: Sequence[Any]) -> tuple[float, Any]:
        """Make a call for each of `values`. Gives this rank's seconds, and `y`."""
        return self._loop.send(values)

    def calls_in(self, seconds: float) -> int:
        """How many calls fill `seconds`, as far as is known."""
        return min(max(int(seconds / self._cost), 1), _MOST_CALLS)

    def time(self, pacer: Communicator, calls: int, alone: bool = False) -> list[float]:
        """The slowest rank's seconds for each batch."""
        values, barrier = self.take(calls), pacer.barrier
        seconds, began = [], perf_counter()
        for batch in [[value] for value in values] if alone or self._alone else [values]:
            self._before()
            # A rank may doze off in the first barrier, but all leave the second together.
            barrier()
            barrier()
            seconds.append(self._loop.send(batch)[0])
            # No rank takes the memory bus, or the core, from one that is still in the call.
            barrier()
        *slowest, whole = pacer.allreduce(np.array([*seconds, perf_counter() - began]), "max")
        self._cost = min(self._cost, whole / calls)
        return list(map(float, slowest))


def race(pacer: Communicator, contenders: Iterable[Contender], schedule: Schedule) -> list[float]:
    """Fill in each one's `timing`, and give its seconds a call. Collective over `pacer`."""
    entrants, collecting = list(contenders), gc.isenabled()
    gc.disable()
    try:
        for each in entrants:
            for _ in range(3 if schedule.warmup is None else bool(schedule.warmup)):
                filling = max(each.calls_in(schedule.repeat_seconds), _LEAST_WARM_UP)
                each.time(pacer, schedule.warmup or filling)
        for repeat in range(schedule.repeats):
            for each in entrants[:: -1 if repeat % 2 else 1]:
                calls = schedule.calls or each.calls_in(schedule.repeat_seconds)
                each.timing.samples.append(sum(each.time(pacer, calls)) / calls)
                if schedule.spread:
                    each.timing.singles += each.time(pacer, min(calls, 200), alone=True)
    finally:
        if collecting:
            gc.enable()
    return [each.timing.seconds for each in entrants]
