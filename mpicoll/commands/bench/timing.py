"""Timing several libraries' calls for one case, in turns."""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

import numpy as np

from ...communicator import Communicator
from .entries import Entry

REWRITE_FROM = 64 << 10
"""From this size, the input is rewritten before each call, and each call is timed alone."""
_LEAST_WARM_UP = 2
"""Calls in each of three rounds. Libraries map pages and try methods in their first few."""
_MOST_CALLS = 100_000


@dataclass(frozen=True)
class Method:
    """How much to measure."""

    repeats: int = 7
    repeat_seconds: float = 0.005
    calls: int | None = None
    """In each repeat; by default as many as fill `repeat_seconds`."""
    warmup: int | None = None
    verify: bool = True
    spread: bool = False


@dataclass
class Timing:
    """What was measured of one call, the same on all ranks."""

    statement: str
    samples: list[float] = field(default_factory=list)
    """Each repeat's seconds per call, on the slowest rank."""
    wrong: int | None = None
    """Wrong elements on all ranks, if they were counted."""
    singles: list[float] = field(default_factory=list)
    """The seconds of calls that were timed alone, for `Method.spread`."""

    @property
    def seconds(self) -> float:
        """The median of the repeats."""
        return median(self.samples)


class _Runner:
    def __init__(self, pacer: Communicator, entry: Entry, method: Method) -> None:
        self.timing = Timing(entry.statement)
        self._pacer, self._entry, self._method = pacer, entry, method
        self._workload, self._case = entry.workload, entry.workload.case
        self._loop = entry.start()
        self._made = 0
        self._cost = float("inf")
        """The least that a call has taken, with its preparation."""

    def try_once(self) -> None:
        """Make one call and count its wrong elements."""
        found = self._entry.call_once(self._loop, self._roots(1)[0], self._method.verify)
        everyone = self._pacer.allgather(np.array([found]))
        self._cost = min(self._cost, everyone[:, 0].max())
        if self._method.verify:
            self.timing.wrong = (self.timing.wrong or 0) + int(everyone[:, 1].sum())

    def warm_up(self) -> None:
        if self._method.warmup is None:
            for _ in range(3):
                self._time(max(self._calls(), _LEAST_WARM_UP))
        elif self._method.warmup:
            self._time(self._method.warmup)

    def repeat(self) -> None:
        calls = self._method.calls or self._calls()
        self.timing.samples.append(float(self._time(calls).sum()) / calls)
        if self._method.spread:
            self.timing.singles += self._time(min(calls, 200), alone=True).tolist()

    def _calls(self) -> int:
        return min(max(int(self._method.repeat_seconds / self._cost), 1), _MOST_CALLS)

    def _roots(self, calls: int) -> list[int]:
        case, first = self._case, self._made
        self._made += calls
        if case.root is not None or not case.op.rooted:
            return [case.root or 0] * calls
        return (np.arange(first, first + calls) % case.ranks).tolist()

    def _time(self, calls: int, alone: bool = False) -> np.ndarray:
        """The slowest rank's seconds for each batch. Short calls share one reading of the clock."""
        roots, barrier = self._roots(calls), self._pacer.barrier
        alone = alone or self._case.nbytes >= REWRITE_FROM
        seconds, began = [], perf_counter()
        for batch in [[root] for root in roots] if alone else [roots]:
            self._workload.rewrite()
            # A rank may doze off in the first barrier, but all leave the second together.
            barrier()
            barrier()
            seconds.append(self._loop.send(batch)[0])
            # No rank takes the memory bus, or the core, from one that is still in the call.
            barrier()
        slowest = self._pacer.allreduce(np.array([*seconds, perf_counter() - began]), "max")
        self._cost = min(self._cost, slowest[-1] / calls)
        return np.asarray(slowest[:-1])


def race(pacer: Communicator, entries: Mapping[str, Entry], method: Method) -> dict[str, Timing]:
    """Time the entries that their libraries accept. Collective over `pacer`."""
    runners = {}
    collecting = gc.isenabled()
    gc.disable()
    try:
        # Sums in place overflow when they are repeated.
        with np.errstate(all="ignore"):
            for name, entry in entries.items():
                runner = _Runner(pacer, entry, method)
                try:
                    runner.try_once()
                except entry.refusals:
                    continue
                runner.warm_up()
                runners[name] = runner
            order = list(runners.values())
            for _ in range(method.repeats):
                for runner in order:
                    runner.repeat()
                order.reverse()
            if method.verify and order:
                # A repeated call takes another route through mpicoll than the first.
                next(iter(runners.values())).try_once()
    finally:
        if collecting:
            gc.enable()
    return {name: runner.timing for name, runner in runners.items()}
