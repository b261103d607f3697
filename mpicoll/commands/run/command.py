"""`mpicoll run`: prepare each rank's environment, and hand the process to the program."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ..commandline import RankCommand
from . import environment

_MAIN = Path(__file__).with_name("main.py")


class _RunCommand(RankCommand):
    def start_ranks(self, count: int, command: Sequence[str]) -> NoReturn:
        environment.choose_master()
        super().start_ranks(count, command)


def _check_folder(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if path is not None and not os.access(os.path.dirname(path), os.W_OK):
        raise click.BadParameter(f"the folder of {path!r} is missing or cannot be written")
    return path


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as in `python -m`.")
@click.option("--profile", is_flag=True, help="At exit, print where the calls' time went.")
@click.option(
    "--profile-json",
    type=click.Path(dir_okay=False, writable=True, resolve_path=True),
    callback=_check_folder,
    help="Write the profile to this file, as JSON.",
)
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(program: str, arguments: tuple[str, ...], **options: Any) -> None:
    """Run a Python program, with mpi4py's collectives on mpicoll.

    All that follows PROGRAM is its own. The exit status is the program's.
    """
    environment.describe_job()
    environment.share_threads()
    # A new interpreter, since libraries read the number of threads only as they load.
    os.execv(sys.executable, [sys.executable, str(_MAIN), json.dumps(options), program, *arguments])
