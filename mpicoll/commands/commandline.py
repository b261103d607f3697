"""What the commands share: `-n`, exit statuses, option types, and output from rank 0."""

import enum
import json
import math
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import click

from .. import lifecycle, runtime
from ..conformance.outputs import SCHEMA_VERSION
from ..conformance.text import format_table as format_table
from ..errors import MpicollError, UnavailableError, name_ranks
from ..kernels import registry
from ..runtime import launch
from ..settings import Settings

_BYTES_PER_RANK = 128 << 20
_REPORT_SECONDS = 5.0
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class ExitStatus(enum.IntEnum):
    """The exit statuses of every command."""

    OK = 0
    FAILED = 1
    USAGE = 2
    UNAVAILABLE = 3
    TOO_SLOW = 4

    @classmethod
    def of(cls, error: MpicollError) -> "ExitStatus":
        """The status of a command that ends with `error`."""
        return cls.UNAVAILABLE if isinstance(error, UnavailableError) else cls.FAILED


class RankCommand(click.Command):
    """A command that runs on every rank: `@click.command(cls=RankCommand)`.

    It gains `-n N`, which starts the ranks. The callback returns an ExitStatus, the same on all
    ranks, or None for success. An MpicollError becomes a short message and its exit status.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params[:0] = [
            click.Option(
                ["-n", "-np", "--ranks"],
                type=click.IntRange(1),
                metavar="N",
                help="Start N ranks. Leave it out under mpirun or srun.",
            ),
            click.Option(["--launched"], is_flag=True, hidden=True),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["mpicoll.words"] = list(args)
        try:
            return super().parse_args(ctx, args)
        except UnavailableError as error:
            echo(f"mpicoll: {error}", err=True)
            ctx.exit(ExitStatus.UNAVAILABLE)
        except click.UsageError as error:
            _refuse(ctx, error)

    def start_ranks(self, count: int, command: Sequence[str]) -> NoReturn:
        """Run `command` on `count` ranks, and exit as they do."""
        launch.exec_ranks(count, command)

    def invoke(self, ctx: click.Context) -> None:
        ranks, launched = ctx.params.pop("ranks"), ctx.params.pop("launched")
        try:
            _check_environment()
            if ranks and not launched:
                self.start_ranks(ranks, _rank_command(ctx, ranks))
            status = super().invoke(ctx)
        except UnavailableError as error:
            echo(f"mpicoll: {error}", err=True)
            status = ExitStatus.UNAVAILABLE
        except click.UsageError as error:
            _refuse(ctx, error)
        except MpicollError as error:
            # Every rank speaks, because rank 0 may be the one that is stuck or gone.
            click.echo(f"mpicoll: rank {_world_rank()}: {error}", err=True)
            status = ExitStatus.FAILED
        ctx.exit(int(status or ExitStatus.OK))


class Names(click.ParamType):
    """Names separated by commas, in any letter case; `all` stands for all the `choices`."""

    name = "names"

    def __init__(self, choices: Sequence[str] = (), aliases: Mapping[str, str] | None = None):
        self.choices = choices
        self.aliases = aliases or {}

    def convert(self, value: Any, param: Any, ctx: Any) -> list[str]:
        names: list[str] = []
        for word in value.lower().replace(",", " ").split() if isinstance(value, str) else value:
            name = self.aliases.get(word, word)
            if self.choices and name not in (*self.choices, "all"):
                self.fail(f"{word!r} is not one of {', '.join(self.choices)}, all", param, ctx)
            names += self.choices if self.choices and name == "all" else [name]
        if value != () and not names:
            self.fail("give at least one name", param, ctx)
        return list(dict.fromkeys(names))


class Positive(click.ParamType):
    """A finite number that is greater than `above`."""

    name = "number"

    def __init__(self, above: float = 0) -> None:
        self.above = above

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        with suppress(ValueError):
            if self.above < float(value) < math.inf:
                return float(value)
        self.fail(f"{value!r} is not a number above {self.above:g}", param, ctx)


class Sizes(click.ParamType):
    """A number of bytes such as 512, 64K or 1.5MiB, or with `many` a list of them with commas."""

    name = "size"

    def __init__(self, many: bool = False) -> None:
        self.many = many

    def convert(self, value: Any, param: Any, ctx: Any) -> int | list[int]:
        sizes = []
        for word in value.strip(", ").split(",") if self.many else [value]:
            found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([KMG]?)(?:I?B)?", word.strip().upper())
            if not found or not (size := int(float(found[1]) * _UNITS[found[2]])):
                self.fail(f"{word!r} is not a positive size such as 512, 64K or 1G", param, ctx)
            sizes.append(size)
        return sizes if self.many else sizes[0]


def check_backend(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    """The callback of an option that names a backend."""
    try:
        if name is not None:
            registry.check_name(name := name.strip().lower())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return name


def format_size(nbytes: float) -> str:
    """Say a size as in '8 B' or '1.5 MiB'."""
    unit = max(
        (name for name in _UNITS if nbytes >= _UNITS[name]), key=_UNITS.__getitem__, default=""
    )
    return f"{nbytes / _UNITS[unit]:.4g} {unit}{'i' * bool(unit)}B"


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def echo(text: str = "", *, err: bool = False) -> None:
    """Print on rank 0 only."""
    if _world_rank() == 0:
        click.echo(text, err=err)


def echo_json(report: Mapping[str, Any]) -> None:
    """Print `report` on rank 0, with the schema's version."""
    echo(json.dumps({"schema_version": SCHEMA_VERSION, **report}, indent=2))


def describe_world(hosts: Sequence[str]) -> str:
    """Say which ranks are where, and point out a world of one, which is seldom meant."""
    hint = "; for more ranks, give -n or use mpirun" if len(hosts) == 1 else ""
    return name_ranks(range(len(hosts)), hosts) + hint


def host_memory() -> int:
    """This host's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _world_rank() -> int:
    MPI = runtime.running_mpi()
    return MPI.COMM_WORLD.rank if MPI else 0


def _refuse(ctx: click.Context, error: click.UsageError) -> NoReturn:
    """Report wrong usage once for the job, even if it is found before MPI has started."""
    message = f"mpicoll {ctx.info_name}: {error.format_message()}"
    everyone: Any = None
    if launch.started_by():
        with suppress(UnavailableError):
            everyone = runtime.start_mpi().COMM_WORLD
            lifecycle.install()
    if everyone is None or everyone.rank == 0:
        click.echo(message, err=True)
        for rank in range(1, everyone.size if everyone else 1):
            everyone.send(None, rank)
        ctx.exit(ExitStatus.USAGE)
    reported, deadline = everyone.irecv(source=0), time.monotonic() + _REPORT_SECONDS
    while not reported.test()[0]:
        if time.monotonic() > deadline:
            # Rank 0 has found nothing wrong: this host's variables or plug-ins differ.
            click.echo(f"{message} (rank {everyone.rank} on {os.uname().nodename})", err=True)
            lifecycle.abort(ExitStatus.USAGE)
        time.sleep(0.01)
    ctx.exit(ExitStatus.USAGE)


def _check_environment() -> None:
    try:
        registry.check_name(Settings.from_environment().backend)
    except ValueError as error:
        where = "" if str(error).startswith("MPICOLL_") else "MPICOLL_BACKEND: "
        raise click.UsageError(f"{where}{error}") from None


def _rank_command(ctx: click.Context, ranks: int) -> list[str]:
    """What each of `ranks` ranks is to run, if they may be started from here."""
    if launcher := launch.started_by():
        raise click.UsageError(f"-n starts ranks, but {launcher} already has. Leave out -n")
    if ranks * _BYTES_PER_RANK > host_memory():
        raise click.UsageError(
            f"-n is the number of ranks, and this host lacks the memory for {ranks}. "
            "Start a job on several hosts with mpirun or srun"
        )
    # The ranks import from the working directory only if this process does.
    python = [sys.executable] if os.getcwd() in sys.path else [sys.executable, "-P"]
    words = [str(ctx.info_name), "--launched", *ctx.meta["mpicoll.words"]]
    return [*python, "-m", "mpicoll", *words]
