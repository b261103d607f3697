"""`mpicoll stress`."""

import time

import click

from ...settings import UNSET
from ...world import init
from .. import commandline as cli
from ..commandline import ExitStatus, echo
from .runner import Run

_MOST_FAULTS_SHOWN = 5
_COPIES = 64
"""About how many arrays of the largest size a rank may hold, besides one for each rank."""


@cli.rank_command("stress")
@click.option("--operations", type=click.IntRange(1), default=20_000, help="How many calls.")
@click.option("--seed", type=int, default=0, help="The same seed makes the same calls.")
@click.option("-e", "--maxbytes", type=cli.Sizes(), default="8M", help="Of the largest arrays.")
@cli.backend_option
@cli.json_option
def command(
    operations: int, seed: int, maxbytes: int, backend: str | None, as_json: bool
) -> ExitStatus:
    """Mix all calls, sizes and rings at random, and check every result."""
    world = init(backend=backend or UNSET)
    cli.check_fits(world, maxbytes, _COPIES + world.size)
    faults: list[str] = []
    wrong = 0

    def on_fault(text: str) -> None:
        nonlocal wrong
        wrong += 1
        if wrong <= _MOST_FAULTS_SHOWN:
            # At once, since a run that has gone wrong may not reach its end.
            faults.append(f"rank {world.rank}: {text}")
            click.echo(f"WRONG on {faults[-1]}", err=True)

    began = time.monotonic()
    run = Run(world, seed, maxbytes, on_fault)
    if not as_json:
        echo(f"Seed {seed}, backend {world.backend}, {cli.describe_world(world.hosts)}")
    run.perform(operations)
    wrong, seconds = world.allreduce(wrong), time.monotonic() - began
    shown = [fault for each in world.allgather_object(faults) for fault in each]
    counts = dict(sorted(run.counts.items()))
    if as_json:
        settings = {"seed": seed, "backend": world.backend, "ranks": world.size}
        results = {"operations": operations, "seconds": seconds, "wrong": wrong, "faults": shown}
        cli.echo_json({**settings, **results, "counts": counts})
    else:
        echo(cli.format_table([("on rank 0", "count"), *counts.items()]))
        echo(f"{operations} operations in {seconds:.1f} s: {wrong or 'no'} wrong results")
    return ExitStatus.FAILED if wrong else ExitStatus.OK
