"""Hold every collective to the oracle on sub-rings: `layouts.py LENGTHS LAYOUT...`.

A layout such as "abab" names the host of each of its ranks.
"""

import sys

import numpy as np

import mpicoll
from mpicoll.collectives import COLLECTIVES
from mpicoll.conformance.inputs import values
from tests.ranks.checks import WITH_ARRAYS, assert_same, check, expected

REDUCTIONS = [
    ("float32", "sum"),
    ("bfloat16", "avg"),
    ("float16", "max"),
    ("complex128", "prod"),
    ("int8", "sum"),
]


def laid_out(world, layout):
    """The sub-ring with that layout, or None on the other ranks."""
    names = list(dict.fromkeys(world.hosts))
    free = [[r for r, host in enumerate(world.hosts) if host == name] for name in names]
    return world.subgroup([free[ord(letter) - ord("a")].pop() for letter in layout])


def check_all(comm, lengths):
    turn = 0
    for name in WITH_ARRAYS:
        for dtype, op in REDUCTIONS if COLLECTIVES[name].reduces else [("record", "sum")]:
            for length in lengths:
                turn += 1
                out = ("given", "in-place", "new")[turn % 3]
                check(
                    comm, name, dtype=dtype, op=op, shape=(length,), root=turn, out=out, mode="once"
                )
    inputs = [values((lengths[-1],), np.float32, rank) for rank in range(comm.size)]
    for _ in range(4):
        assert_same(comm.allreduce(inputs[comm.rank]), expected(comm, "allreduce", inputs))
        comm.barrier()
    check_shared_arrays(comm)


def check_shared_arrays(comm):
    """On all hosts, on the first only, and on all ranks but the first."""
    whole = comm.empty(20_000, np.float32)
    for turn, is_shared in enumerate(
        [True, True, comm.hosts[comm.rank] == comm.hosts[0], comm.rank]
    ):
        inputs = [values((5_000 + turn,), np.float32, rank, turn) for rank in range(comm.size)]
        x = (whole if is_shared else whole.copy())[comm.rank + turn :][: 5_000 + turn]
        x[:] = inputs[comm.rank]
        found = comm.allreduce(x, out=x if turn else None)
        assert_same(found, expected(comm, "allreduce", inputs))


if __name__ == "__main__":
    world = mpicoll.init(timeout=60)
    for layout in sys.argv[2:]:
        if (comm := laid_out(world, layout)) is not None:
            with comm:
                backend = "twolevel" if len(set(layout)) > 1 else "shm"
                assert comm.explain("allreduce").backend == backend, comm.explain("allreduce")
                check_all(comm, [int(length) for length in sys.argv[1].split(",")])
                if comm.rank == 0:
                    print(layout, flush=True)
        world.barrier()
