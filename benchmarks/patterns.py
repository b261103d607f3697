"""Time what the loops of real programs do, beside mpi4py, on 2 ranks.

\b
    ./run python benchmarks/patterns.py                     # under each MPI library
    mpiexec -n 2 python benchmarks/patterns.py late,rings   # some groups, on this job's ranks

A ratio is mpi4py's time over mpicoll's, under the library that makes it lowest. The group `costs`
has figures of mpicoll alone. The statements are in pattern_list.py.
"""

import json
import resource
import time
from functools import cache
from statistics import geometric_mean

import click
import libraries
import numpy as np
import psutil
from pattern_list import GROUPS, VERY_LATE

import mpicoll
from mpicoll import runtime
from mpicoll.commands.commandline import Names, format_size, joined
from mpicoll.commands.timing import Contender, Schedule, race
from mpicoll.runtime import launch

LONGEST = 3000
SCHEDULE = Schedule(repeats=9, repeat_seconds=0.002)
LOOPBACK_HOSTS = ("-launcher", "fork", "-hosts", "127.0.0.1:1,127.0.0.2:1")
RINGS_WEIGHED = 16


@cache
def hypot_for_mpi():
    def hypot(first, second, datatype):
        result = np.frombuffer(second, np.float32)
        np.hypot(np.frombuffer(first, np.float32), result, out=result)

    return runtime.load_mpi().Op.Create(hypot, commute=True)


def names_for(comm, nbytes):
    """All that a statement may use."""
    MPI, rank, ranks, f4 = runtime.load_mpi(), comm.rank, comm.size, np.dtype(np.float32)
    count = nbytes // 4 or LONGEST + ranks
    x, out, *outs = (np.ones(count, f4) for _ in range(6))
    odd, odd_out = (np.zeros(4 * count + 1, np.uint8)[1:].view(f4) for _ in range(2))
    return {
        **{"comm": comm, "ANY": mpicoll.ANY, "wait_any": mpicoll.wait_any},
        **{"mpi": MPI.COMM_WORLD, "MPI": MPI, "status": MPI.Status()},
        **{name: getattr(MPI, name) for name in ("IN_PLACE", "SUM", "MAX", "FLOAT")},
        **{"Waitall": MPI.Request.Waitall, "Waitany": MPI.Request.Waitany},
        **{"rank": rank, "ranks": ranks, "after": (rank + 1) % ranks, "before": (rank - 1) % ranks},
        **{"x": x, "out": out, "outs": outs, "whole": np.ones(count * ranks, f4)},
        **{"odd": odd, "odd_out": odd_out, "grid": np.ones((64, 64), f4), "text": "a" * LONGEST},
        **{"length": np.zeros(1, int), "counts": np.zeros(ranks, int), "stamp": np.zeros(1)},
        **{"everyone": np.arange(ranks), "f4": f4, "hypot": hypot_for_mpi(), "sleep": time.sleep},
        **{"np": np, "empty": np.empty, "concatenate": np.concatenate},
    }


def time_pattern(comm, pattern, nbytes, statements):
    """The microseconds of each of `statements`."""
    lengths = np.random.default_rng(0).permutation(LONGEST) + 1
    varying = "n, root", [(int(n), call % comm.size) for call, n in enumerate(lengths)]
    names, schedule = names_for(comm, nbytes), SCHEDULE
    if pattern.late:
        schedule = Schedule(repeats=min(int(0.15 / pattern.late) * 2 + 3, 15), calls=1, warmup=0)
    contenders = [Contender(each, names, varying=varying) for each in statements]
    return [seconds * 1e6 for seconds in race(comm, contenders, schedule)]


def costs(comm):
    """What has no counterpart in mpi4py to be timed beside it."""
    began, used = time.perf_counter(), time.process_time()
    (leaving,) = time_pattern(comm, VERY_LATE, 0, [VERY_LATE.ours])
    share = (time.process_time() - used) / (time.perf_counter() - began)
    yield VERY_LATE.name, f"{leaving:.0f} µs"
    yield "processor time of the rank that waits for it", f"{share:.1%} of a core"

    def memory():
        # The host's count of shared memory has the pages that are reserved but not yet touched.
        comm.barrier()
        held = psutil.Process().memory_full_info().uss + psutil.virtual_memory().shared / comm.size
        comm.barrier()
        return held

    held = memory()
    rings = [comm.dup() for _ in range(RINGS_WEIGHED)]
    for ring in rings:
        ring.allreduce(1)
    each = (memory() - held) / RINGS_WEIGHED
    yield "memory of a ring that has made a small call", f"{each / 1024:.0f} KiB a rank"
    for ring in rings:
        ring.close()

    x, out = (np.ones(16 << 20, np.float32) for _ in range(2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    comm.allreduce(x, out=out)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    yield "peak memory that an allreduce of 64 MiB adds", f"{grown / 1024:.1f} MiB"
    names = names_for(comm, 4) | {"x": x, "out": out}
    for call in "allreduce(x", "sendrecv(x, after, before":
        start, schedule = f"work = comm.{call}, out=out, async_op=True)", Schedule(5, warmup=1)
        (pause,) = race(comm, [Contender(f"{start}; work.wait()", names)], schedule)
        steps = f"{start}; work.wait()", f"sleep({pause})", f"{start}; sleep({pause}); work.wait()"
        alone, step, both = race(comm, [Contender(each, names) for each in steps], schedule)
        hidden = f"{(alone + step - both) / min(alone, step):.0%} of {alone * 1e3:.1f} ms"
        yield f"an asynchronous {call.partition('(')[0]} of 64 MiB, hidden behind a sleep", hidden


def measure(groups, keyword):
    """This job's report, or None off rank 0."""
    comm, rows = mpicoll.init(), []
    for group in groups:
        for pattern in GROUPS.get(group, []):
            for nbytes in pattern.sizes if keyword in pattern.name else ():
                name = pattern.name + f", {format_size(nbytes)}" * bool(nbytes)
                times = time_pattern(comm, pattern, nbytes, [pattern.ours, pattern.theirs])
                rows.append([group, name, *times])
    alone = list(costs(comm)) if "costs" in groups and not keyword else []
    return None if comm.rank else {"mpi": launch.library_name(), "rows": rows, "costs": alone}


def describe(reports):
    lowest = {}
    for report in reports:
        for group, name, ours, theirs in report["rows"]:
            found = theirs / ours, ours, theirs, report["mpi"]
            lowest[group, name] = min(lowest.get((group, name), found), found)
    for group in dict.fromkeys(group for group, _ in lowest):
        own = {name: found for (each, name), found in lowest.items() if each == group}
        rows = [
            [name, libraries.figure(ours), libraries.figure(theirs), libraries.ratio(ratio), mpi]
            for name, (ratio, ours, theirs, mpi) in own.items()
        ]
        mean = geometric_mean(ratio for ratio, *_ in own.values())
        rows.append(["geometric mean", "", "", libraries.ratio(mean), ""])
        yield libraries.markdown([group, "mpicoll, µs", "mpi4py, µs", "ratio", "on"], rows)
    yield from (libraries.markdown(["costs", ""], r["costs"]) for r in reports if r["costs"])


@click.command(help=__doc__, epilog=f"GROUPS are {', '.join(GROUPS)} and costs; by default all.")
@click.argument("groups", nargs=-1, type=Names([*GROUPS, "costs"]), callback=joined)
@click.option("-k", "keyword", default="", help="Only the patterns with this in their name.")
@libraries.options
@click.option("--json", "as_json", is_flag=True, hidden=True)
def main(groups, keyword, wheels, environments, as_json):
    chosen = groups or [*GROUPS, "costs"]
    if not any(keyword in each.name for g in chosen for each in GROUPS.get(g, [])) and keyword:
        raise click.UsageError(f"no pattern of {', '.join(chosen)} has {keyword!r} in its name")
    on_one_host = [group for group in chosen if group != "hosts"]
    if launch.started_by():
        if report := measure(groups or on_one_host, keyword):
            click.echo(json.dumps(report) if as_json else "\n\n".join(describe([report])))
        return
    reports, script = [], [__file__, "--json", "-k", keyword]
    for python in libraries.pythons(wheels, environments):
        if on_one_host:
            reports.append(libraries.on_ranks(python, 2, [*script, *on_one_host]))
        on_one_host = [group for group in on_one_host if group != "costs"]
        if "hosts" in chosen and libraries.vendor(python) == "MPICH":
            reports.append(libraries.on_ranks(python, 2, [*script, "hosts"], LOOPBACK_HOSTS))
    click.echo("\n\n".join(describe(reports)))


if __name__ == "__main__":
    main()
