"""Measuring a problem: mpicoll and the chosen peers side by side, with their values verified."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np

from ...communicator import Communicator
from ..timing import Schedule, Timing, race
from . import calls
from .calls import CheckedCall
from .with_gloo import Gloo
from .workload import Problem, Workload

OURS, MEMCPY = "mpicoll", "memcpy"
PEERS = ("mpi4py", "gloo", "reference", "float32")
COPIES = 5
"""Arrays that a rank holds: an input and a result, a pair for a peer, and room to compare."""

Peer = Callable[[Workload], CheckedCall | None]


@dataclass(frozen=True)
class Measurement:
    """One problem's timings, by library. A peer that lacks the call is left out."""

    case: Problem
    timings: dict[str, Timing]

    def algbw(self, name: str = OURS) -> float:
        """The case's size over its time, in GB/s."""
        return self.case.nbytes / self.timings[name].seconds / 1e9

    def busbw(self, name: str = OURS) -> float:
        """`algbw`, scaled so that ops and rank counts can be compared with a link's speed."""
        return self.algbw(name) * self.case.op.bus_factor(self.case.ranks)

    def speedup(self, peer: str) -> float:
        """The peer's time over mpicoll's."""
        return self.timings[peer].seconds / self.timings[OURS].seconds


def start_peer(name: str, comm: Communicator, pacer: Communicator, stack: ExitStack) -> Peer:
    """One of `PEERS`, which lasts as long as `stack`. Collective."""

    def as_float32_sum(plain: Workload) -> CheckedCall:
        case = replace(plain.case, dtype=np.dtype(np.float32), asked_bytes=plain.case.nbytes)
        return calls.ours(comm, replace(case, reduction=case.reduction and "sum"))

    if name == "gloo":
        stack.callback((gloo := Gloo(pacer)).close)
        return gloo.call
    if name == "reference":
        reference = stack.enter_context(pacer.dup(backend=name))
        return lambda plain: calls.ours(reference, replace(plain.case, shared=False), plain)
    return as_float32_sum if name == "float32" else calls.with_mpi4py


def measure(
    comm: Communicator,
    pacer: Communicator,
    case: Problem,
    schedule: Schedule,
    peers: Mapping[str, Peer] = {},
    memcpy: bool = False,
    verify: bool = True,
) -> Measurement:
    """Time `case` on `comm`, while `pacer`, a ring of the same ranks, keeps them in step."""
    plain = Workload(case, comm.rank)
    field = {OURS: calls.ours(comm, case, plain)}
    field |= {name: call for name, peer in peers.items() if (call := peer(plain))}
    if memcpy and case.count:
        field[MEMCPY] = calls.memcpy(case)
    return Measurement(case, race_checked(pacer, field, schedule, verify))


# Sums in place overflow when they are repeated.
@np.errstate(all="ignore")
def race_checked(
    pacer: Communicator, field: Mapping[str, CheckedCall], schedule: Schedule, verify: bool
) -> dict[str, Timing]:
    """Time those calls that their libraries accept. Collective over `pacer`."""

    def try_once(call: CheckedCall) -> CheckedCall:
        wrong = int(pacer.allgather(call.try_once(call.take(1)[0], verify)).sum())
        call.timing.wrong = (call.timing.wrong or 0) + wrong if verify else None
        return call

    accepted = {}
    for name, call in field.items():
        with suppress(*call.refusals):
            accepted[name] = try_once(call)
    race(pacer, accepted.values(), schedule)
    if verify:
        # A repeated call takes another route through mpicoll than the first.
        try_once(accepted[OURS])
    return {name: call.timing for name, call in accepted.items()}
