"""What the programs share: a stopwatch for their communication, and their command line.

Each program has the same parts:

    SIZES                            the arguments of `prepare` and `check`, by name
    prepare(rank, ranks, ...)        this rank's input
    with_mpicoll(comm, input, talk)  the program; it returns this rank's result
    with_mpi4py(comm, input, talk)   the same program for mpi4py
    check(results, ...)              raises unless all ranks' results are right

`with talk:` marks communication, including the copies that a library needs for it.
"""

import argparse
import sys
from time import perf_counter


class Stopwatch:
    """Adds up the time spent in its `with` blocks."""

    __slots__ = ("began", "seconds")

    def __init__(self):
        self.seconds = 0.0

    def __enter__(self):
        self.began = perf_counter()

    def __exit__(self, kind, error, traceback):
        self.seconds += perf_counter() - self.began


def share(length, rank, ranks):
    """The slice of `length` items that a rank holds, as `np.array_split` cuts them."""
    least, longer = divmod(length, ranks)
    start = rank * least + min(rank, longer)
    return slice(start, start + least + (rank < longer))


def main():
    """Run the program that was started, once, and check its result."""
    program = sys.modules["__main__"]
    parser = argparse.ArgumentParser(description=program.__doc__)
    parser.add_argument("size", nargs="?", choices=program.SIZES, default="small")
    parser.add_argument("--mpi4py", action="store_true", help="run the mpi4py version")
    options = parser.parse_args()
    if options.mpi4py:
        from mpi4py import MPI

        comm, version, gather = MPI.COMM_WORLD, program.with_mpi4py, MPI.COMM_WORLD.gather
    else:
        import mpicoll

        comm = mpicoll.init()
        version, gather = program.with_mpicoll, comm.gather_object
    size, talk = program.SIZES[options.size], Stopwatch()
    given = program.prepare(comm.rank, comm.size, **size)
    began = perf_counter()
    result = version(comm, given, talk)
    seconds = perf_counter() - began
    if results := gather(result):
        program.check(results, **size)
        print(f"right on {comm.size} rank(s), in {seconds * 1e3:.1f} ms")
