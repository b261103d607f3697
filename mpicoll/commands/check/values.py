"""Running each collective on a backend, and finding the ranks whose results are wrong."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...collectives import ALLREDUCE, BARRIER, Collective
from ...communicator import Communicator
from ...conformance import inputs, oracle
from ...dtypes import BFLOAT16
from ..bench import calls
from ..bench.workload import OPS, ROUNDTRIP, Problem

SAME_BITS = "same bits"
"""The row for sums whose rounding depends on their order."""
_FLOAT32 = np.dtype(np.float32)
_DAWDLE = 0.02
_SIZES = (100, 70_001, 2_500_001)
"""Backends move small, middling and large arrays in different ways."""


@dataclass(frozen=True)
class Outcome:
    """How one op went on one backend."""

    op: str
    backend: str
    path: str
    wrong_ranks: list[int]


def check_backend(world: Communicator, comm: Communicator, name: str) -> Iterator[Outcome]:
    """Verify each op on `comm`, which runs backend `name`; `world` collects the verdicts."""
    sample = comm.memory().empty((comm.size,), _FLOAT32)

    def outcome(row: str, call: str, wrong: int) -> Outcome:
        ranks = np.flatnonzero(world.allgather(wrong)).tolist()
        return Outcome(row, name, comm.explain(call, sample).path, ranks)

    for op in OPS.values():
        call = "send" if op is ROUNDTRIP else op.name
        if op is BARRIER:
            yield outcome(op.name, call, _leaves_early(world, comm))
        else:
            yield outcome(op.name, call, sum(_count_wrong(comm, op, size) for size in _SIZES))
    if comm._engine.backends.asked_for.exact_order:
        yield outcome(SAME_BITS, ALLREDUCE.name, _count_wrong_bits(comm))


def _count_wrong(comm: Communicator, op: Collective, size: int) -> int:
    call = calls.ours(comm, Problem(op, _FLOAT32, "sum" if op.reduces else None, size, comm.size))
    # A call that is repeated takes another route than the first.
    return sum(map(call.try_once, [0, *[comm.size - 1] * 3]))


def _leaves_early(world: Communicator, comm: Communicator) -> int:
    """1 if this rank gets through a barrier before the last rank, which dawdles, has come."""
    began = time.monotonic()
    world.barrier()
    if comm.rank == comm.size - 1:
        time.sleep(2 * _DAWDLE)
    comm.barrier()
    return int(time.monotonic() - began < _DAWDLE)


def _count_wrong_bits(comm: Communicator) -> int:
    memory, wrong = comm.memory(), 0
    for dtype in _FLOAT32, BFLOAT16:
        everyone = [inputs.values((257,), dtype, rank, edges=False) for rank in range(comm.size)]
        found = memory.to_host(comm.allreduce(memory.from_host(everyone[comm.rank])))
        wrong += int(np.count_nonzero(found != oracle.reduced(everyone)))
    return wrong
