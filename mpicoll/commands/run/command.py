"""`mpicoll run`: prepare each rank's environment, and hand the process to the program."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from ..commandline import RankCommand
from . import environment

_MAIN = Path(__file__).with_name("main.py")


class _RunCommand(RankCommand):
    def start_ranks(self, count: int, command: Sequence[str]) -> NoReturn:
        environment.choose_master()
        super().start_ranks(count, command)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as in `python -m`.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run a Python program, with mpi4py's collectives on mpicoll.

    All that follows PROGRAM is its own. The exit status is the program's.
    """
    environment.describe_job()
    environment.share_threads()
    options = json.dumps({"is_module": is_module})
    # A new interpreter, since libraries read the number of threads only as they load.
    os.execv(sys.executable, [sys.executable, str(_MAIN), options, program, *arguments])
