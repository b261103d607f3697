"""Timing several steps in turns, for the benchmarks that run under mpiexec."""

import statistics
import time
from collections.abc import Callable

import mpicoll

ROUNDS = 15
ROUND_SECONDS = 0.02

Step = Callable[[], object]


def medians(comm: mpicoll.Communicator, steps: dict[str, Step]) -> dict[str, float]:
    """Seconds for each step on the slowest rank: the median over interleaved rounds."""

    def timed(step: Step, repeats: int) -> float:
        comm.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            step()
        return comm.allreduce((time.perf_counter() - began) / repeats, "max")

    for step in steps.values():
        timed(step, 4)
    repeats = {name: 1 + int(ROUND_SECONDS / timed(step, 4)) for name, step in steps.items()}
    rounds = [{name: timed(steps[name], repeats[name]) for name in steps} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in steps}
