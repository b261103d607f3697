"""Replay twolevel's float32 allreduce in SimGrid, beside SimGrid's standard algorithms.

\b
    sudo apt install libsimgrid-dev
    ./run python benchmarks/simulate.py --hosts 16 --hosts 127

Each host has one rank and a full-duplex link of 100 Gbit/s to one switch, and a message takes 2 µs
plus its bytes. Computing takes no time. The report is Markdown.
"""

import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
from paper_cluster import Event, PaperCluster

from mpicoll.commands.commandline import Sizes, format_size
from mpicoll.kernels.native.programs import FINISH, SEND

PLATFORM = """<?xml version='1.0'?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1">
  <cluster id="all" prefix="host" suffix="" radical="0-{last}" speed="1Gf"
           bw="100Gbps" lat="1us" sharing_policy="SPLITDUPLEX"/>
</platform>
"""
MODEL = ("network/model:CM02", "network/crosstraffic:0", "smpi/simulate-computation:no")
STANDARD = {"rdb": "recursive doubling", "rab_rdb": "Rabenseifner", "lr": "ring"}
RING_BYTES = 1 << 20
"""Below this a ring cannot win. Nor can it on a power of two of hosts."""
DOUBLING_BYTES = 1 << 20
"""Nor can recursive doubling above this."""
FLOAT = 5
"""MPI_FLOAT, in a trace."""


def trace(rank: int, events: Iterable[Event]) -> Iterator[str]:
    """Each message between two ranks has its number as its tag, by which a wait names it."""
    numbers: Counter[tuple[int, int]] = Counter()
    begun = {}
    for action, peer, nbytes, request in events:
        if action == FINISH:
            yield "wait {} {} {}".format(*begun.pop(request))
        else:
            ends = (rank, peer) if action == SEND else (peer, rank)
            numbers[ends] += 1
            begun[request] = (*ends, numbers[ends])
            yield f"{'isend' if action == SEND else 'irecv'} {peer} {numbers[ends]} {nbytes}"


def microseconds(traces: list[Iterable[str]], *options: str) -> float:
    """When the last rank is through with its trace."""
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), range(len(traces))
        (folder / "platform.xml").write_text(PLATFORM.format(last=ranks[-1]))
        (folder / "hosts").write_text("".join(f"host{rank}\n" for rank in ranks))
        (folder / "traces").write_text("".join(f"{rank}.txt\n" for rank in ranks))
        for rank, actions in enumerate(traces):
            lines = (f"{rank} {action}\n" for action in ("init", *actions, "finalize"))
            (folder / f"{rank}.txt").write_text("".join(lines))
        command = ["smpirun", "-np", str(len(ranks)), "-platform", "platform.xml"]
        command += ["-hostfile", "hosts", "-replay", "traces"]
        command += [f"--cfg={each}" for each in (*MODEL, *options)]
        job = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if job.returncode or not (found := re.search(r"Simulation time (\S+)", job.stderr)):
        raise click.ClickException(f"smpirun failed:\n{job.stderr[-2000:]}")
    return float(found[1]) * 1e6


def best_standard(hosts: int, size: int) -> tuple[float, str]:
    names = ["rdb"] * (size <= DOUBLING_BYTES) + ["rab_rdb"] * (size >= 4 * hosts)
    names += ["lr"] * (size >= RING_BYTES and hosts.bit_count() > 1)
    # These algorithms handle a remainder of elements with a second allreduce.
    count = size // 4 - (size // 4 % hosts if size >= RING_BYTES else 0)
    traces: list[Iterable[str]] = [[f"allreduce {count} 0 {FLOAT}"]] * hosts
    return min((microseconds(traces, f"smpi/allreduce:{name}"), STANDARD[name]) for name in names)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--hosts", type=click.IntRange(2), multiple=True, default=(16, 127, 128))
@click.option("--sizes", type=Sizes(many=True), default="8,4K,64K,256K,4M,64M")
def main(hosts: tuple[int, ...], sizes: list[int]) -> None:
    if not shutil.which("smpirun"):
        raise click.ClickException(
            "SimGrid's smpirun is not on PATH; Debian's is in libsimgrid-dev"
        )
    click.echo(
        "| hosts | size | mpicoll, µs | best standard algorithm | its µs | mpicoll over it |"
    )
    click.echo("|---|---|---|---|---|---|")
    for count in hosts:
        cluster = PaperCluster(range(count), has_rdma=True)
        for size in sizes:
            events = (cluster.events(rank, "allreduce", -(-size // 4)) for rank in range(count))
            ours = microseconds([trace(*each) for each in enumerate(events)])
            theirs, name = best_standard(count, max(size, 4))
            cells = f"{count:,}", format_size(size), f"{ours:,.0f}", name, f"{theirs:,.0f}"
            click.echo(f"| {' | '.join(cells)} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
