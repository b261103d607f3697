"""A call to be timed, written as its library's users would write it. Here are mpicoll's."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from ..collectives import BARRIER
from ..communicator import Communicator
from .cases import IN_PLACE, MANY, NO_OUT, ROUNDTRIP, SENDRECV, Case
from .workload import Workload

Loop = Generator[tuple[float, Any], Sequence[int], None]

# As in timeit, the statement is compiled into the loop, where its names are local variables: no
# library pays for a wrapper. A generator keeps `y` between batches, so freeing a result is timed.
_LOOP = """
def loop(clock, {names}):
    roots = yield 0.0, None
    while True:
        start = clock()
        for root in roots:
            {statement}
        roots = yield clock() - start, y
"""


@dataclass
class Entry:
    """A `statement` that uses `names` and `root`, and leaves its result in `y`."""

    workload: Workload
    statement: str
    names: dict[str, Any]
    read: Callable[[Any], Any] = lambda y: y
    """Turns `y` into a NumPy array, or a list of them."""
    refusals: tuple[type[Exception], ...] = ()
    """What the library raises, on all ranks alike, for a call that it lacks."""

    def start(self) -> Loop:
        """A loop that, when sent some roots, makes one call for each and gives (seconds, y)."""
        names = neighbours(self.workload) | self.names
        statement = self.statement.replace("\n", "\n" + " " * 12)
        scope: dict[str, Any] = {}
        exec(_LOOP.format(names=", ".join(names), statement=statement), scope)
        loop: Loop = scope["loop"](perf_counter, **names)
        next(loop)
        return loop


def neighbours(workload: Workload) -> dict[str, int]:
    """The ranks that statements may name."""
    rank, ranks = workload.rank, workload.case.ranks
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    return {"rank": rank, "ranks": ranks, "after": after, "before": before, "peer": rank ^ 1}


def roundtrip(workload: Workload, send: str, receive: str, send_back: str) -> str:
    """This rank's part in a round trip."""
    if workload.rank ^ 1 == workload.case.ranks:
        return "pass"
    return f"{receive}\n{send_back}" if workload.rank % 2 else f"{send}\n{receive}"


def pieces(case: Case, array: np.ndarray) -> list[np.ndarray]:
    """`array` as the list of arrays that allreduce_many takes."""
    return np.split(array, np.cumsum(case.shares)[:-1])


def ours(comm: Communicator, workload: Workload) -> Entry:
    """The case through mpicoll's public call."""
    case, op = workload.case, workload.case.op
    names = {"comm": comm, "x": workload.x, "y": workload.y, "op": case.reduction}
    if op is MANY:
        names["x"] = pieces(case, workload.x)
        names["y"] = names["x"] if case.mode == IN_PLACE else pieces(case, workload.y)
    arguments = ["x", "after", "before"] if op is SENDRECV else ["x"]
    if op.uneven and op.splits:
        names["counts"] = case.blocks(workload.rank).tolist()
        arguments.append("counts")
    arguments += ["op"] * op.reduces + ["root=root"] * op.rooted

    def call(method: str, arguments: list[str]) -> str:
        if case.mode == NO_OUT:
            return f"y = comm.{method}({', '.join(arguments)})"
        return f"comm.{method}({', '.join(arguments)}, out=y)"

    if op is BARRIER:
        statement = "comm.barrier()"
    elif op is ROUNDTRIP:
        receive = call("recv", ["peer"])
        statement = roundtrip(workload, "comm.send(x, peer)", receive, "comm.send(y, peer)")
    else:
        statement = call(op.name, arguments)
    return Entry(workload, statement, names)


def memcpy(workload: Workload) -> Entry:
    """A copy of the input within each rank: what memory itself allows at that size."""
    x, y = workload.x.view(np.uint8).data, workload.y.view(np.uint8).data
    return Entry(workload, "target[:] = x", {"x": x, "target": y, "y": workload.y})
