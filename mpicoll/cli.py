"""The `mpicoll` command."""

import click

from ._version import __version__
from .commands.bench.command import command as bench
from .commands.check.command import check
from .commands.conformance.command import command as conformance
from .commands.info import info
from .commands.run.command import command as run
from .commands.stress.command import command as stress


@click.group(
    commands={
        "run": run,
        "info": info,
        "check": check,
        "bench": bench,
        "conformance": conformance,
        "stress": stress,
    },
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Collective communication for Python over MPI.

    Exit status: 0 success, 1 a failed check, 2 wrong usage, 3 something unavailable, 4 too slow.
    """
