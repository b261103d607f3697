"""Time unchanged mpi4py calls on mpicoll, beside the same calls on the MPI library itself.

mpiexec -n 2 python benchmarks/mpi4py_calls.py [--sizes 8,8K,1M] [WORD ...]
"""

import argparse
from statistics import geometric_mean

import numpy as np
from mpi4py import MPI

import mpicoll
import mpicoll.mpi
from mpicoll.commands.commandline import Sizes, format_size, format_table
from mpicoll.commands.timing import Contender, Schedule, race

# `x` and `out` have the size in the table, and `part` is one rank's share.
STATEMENTS = [
    "comm.Allreduce(x, out)",
    "comm.Allreduce([x, FLOAT], [out, FLOAT])",
    "comm.Allreduce(IN_PLACE, out)",
    "comm.Reduce(x, out)",
    "comm.Reduce_scatter_block(x, part)",
    "comm.Reduce_scatter(x, part, counts)",
    "comm.Scan(x, out)",
    "comm.Bcast(x)",
    "comm.Allgather(part, out)",
    "comm.Gather(part, out)",
    "comm.Scatter(x, part)",
    "comm.Alltoall(x, out)",
    "comm.Allgatherv(part, [out, counts])",
    "comm.Alltoallv([x, counts], [out, counts])",
    "comm.Alltoallv([x, counts, starts, FLOAT], [out, counts, starts, FLOAT])",
    "comm.Gatherv(part, [out, counts, starts, FLOAT])",
    "comm.Alltoallv([x, counts, starts[::-1], FLOAT], [out, counts])",
    "comm.Alltoallw([x, counts, offsets, types], [out, counts, offsets, types])",
    "comm.Iallreduce(x, out).Wait()",
    "request = comm.Iallreduce(x, out)\nwhile not request.Test(): pass",
    "comm.Ibcast(x).Wait()",
    "comm.Ireduce(x, out).Wait()",
    "comm.Igather(part, out).Wait()",
    "comm.Ialltoallv([x, counts], [out, counts]).Wait()",
    "comm.Bcast([x, derived])",
    "comm.bcast(x)",
    "comm.allgather(part)",
    "comm.allreduce(x)",
]
SIZELESS = [
    "comm.Barrier()",
    "comm.Ibarrier().Wait()",
    "comm.allreduce(1.5)",
    "comm.allreduce(x[0])",
    "comm.reduce(1.5)",
    "comm.bcast(1)",
    "comm.allgather(1)",
    "comm.Split().Free()",
]
SIZELESS += ["new = comm.Split(); new.Barrier(); new.Free()"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD", help="only statements with one of them")
    parser.add_argument("--sizes", default="8,64,512,4K,32K,256K,2M,16M,64M")
    parser.add_argument("--times", action="store_true", help="show microseconds, not ratios")
    options = parser.parse_args()
    sizes = Sizes(many=True).convert(options.sizes, None, None)
    world, derived = mpicoll.init(), MPI.FLOAT.Create_contiguous(1).Commit()
    table = [["times as fast as MPI", *map(format_size, sizes), "mean"]]
    for statement in STATEMENTS + SIZELESS:
        if not any(word in statement for word in options.words or [""]):
            continue
        # The methods of a wrapped communicator are those that `mpicoll run` installs.
        comms = MPI.COMM_WORLD, mpicoll.mpi.wrap(MPI.COMM_WORLD).Dup()
        comms[1].Barrier()  # On Open MPI a nonblocking call would not make the ring.
        found = []
        for nbytes in sizes[:1] if statement in SIZELESS else sizes:
            each = max(nbytes // 4 // world.size, 1)
            names = {name: np.full(each * world.size, 0, np.float32) for name in ("x", "out")}
            names |= {"part": np.ones(each, np.float32), "counts": [each] * world.size}
            names |= {"FLOAT": MPI.FLOAT, "IN_PLACE": MPI.IN_PLACE, "derived": derived}
            names |= {"starts": [each * rank for rank in range(world.size)]}
            names |= {"offsets": [4 * start for start in names["starts"]]}
            names |= {"types": [MPI.FLOAT] * world.size}
            contenders = [Contender(statement, names | {"comm": comm}) for comm in comms]
            found.append(race(world, contenders, Schedule(repeats=5, repeat_seconds=0.003)))
        comms[1].Free()
        cells = [
            f"{a * 1e6:.2f}/{b * 1e6:.2f}" if options.times else f"{a / b:.2f}" for a, b in found
        ]
        mean = geometric_mean(a / b for a, b in found)
        title = statement.replace("\n", "; ")
        table.append([title, *cells, *[""] * (len(sizes) - len(cells)), f"{mean:.2f}"])
    if world.rank == 0:
        print(format_table(table))


if __name__ == "__main__":
    main()
