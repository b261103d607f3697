"""A call to be timed, written as its library's users would write it. Here are mpicoll's."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

from ...arrays.memory import HOST
from ...collectives import BARRIER
from ...communicator import Communicator
from .cases import IN_PLACE, MANY, NO_OUT, ROUNDTRIP, SENDRECV, Case
from .workload import DeviceWorkload, Workload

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
        {finish}
        roots = yield clock() - start, y
"""


@dataclass
class Entry:
    """A `statement` that uses `names` and `root`, and leaves its result in `y`."""

    workload: Workload
    statement: str
    names: dict[str, Any]
    read: Callable[[Any], Any] = lambda y: y
    """Turns `y` into an array of the workload's memory, or a list of them."""
    refusals: tuple[type[Exception], ...] = ()
    """What the library raises, on all ranks alike, for a call that it lacks."""

    def start(self) -> Loop:
        """A loop that, when sent some roots, makes one call for each and gives (seconds, y)."""
        names = neighbours(self.workload) | self.names
        statement = self.statement.replace("\n", "\n" + " " * 12)
        scope: dict[str, Any] = {}
        finish = "pass"
        if self.workload.memory is not HOST:
            finish, names["synchronize"] = "synchronize()", self.workload.memory.synchronize
        exec(_LOOP.format(names=", ".join(names), statement=statement, finish=finish), scope)
        loop: Loop = scope["loop"](perf_counter, **names)
        next(loop)
        return loop

    def call_once(self, loop: Loop, root: int, verify: bool = True) -> tuple[float, int]:
        """The seconds that a call from a fresh start takes here, and its wrong elements."""
        self.workload.reset()
        seconds, result = loop.send([root])
        if not (verify and self.workload.case.count):
            return seconds, 0
        return seconds, self.workload.count_wrong(self.read(result), root)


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


def pieces(case: Case, array: Any) -> list[Any]:
    """`array` as the list of arrays that allreduce_many takes."""
    return [array[start:end] for start, end in pairwise([0, *np.cumsum(case.shares).tolist()])]


def workload_for(comm: Communicator, case: Case, plain: Workload | None = None) -> Workload:
    """The arrays of `case` where `comm` wants them; `plain` if ordinary arrays will do."""
    if comm.memory() is not HOST:
        return DeviceWorkload(case, comm.rank, comm.memory())
    if case.shared:
        return Workload(case, comm.rank, comm.empty)
    return plain or Workload(case, comm.rank)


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
            arguments = arguments + ["like=x"] * (method == "recv" and workload.memory is not HOST)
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
