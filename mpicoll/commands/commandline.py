"""What the commands share: `-n`, exit statuses, option types, and output from rank 0."""

import enum
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import click

from .. import lifecycle, runtime
from ..communicator import Communicator
from ..conformance.outputs import SCHEMA_VERSION
from ..conformance.spellings import resolve
from ..conformance.text import format_table as format_table
from ..errors import MpicollError, UnavailableError, name_ranks
from ..kernels import registry
from ..runtime import launch
from ..settings import Settings

_BYTES_PER_RANK = 128 << 20
_REPORT_SECONDS = 5.0
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
FILE = click.Path(dir_okay=False, path_type=Path)


class ExitStatus(enum.IntEnum):
    """The exit statuses of every command."""

    OK = 0
    FAILED = 1
    USAGE = 2
    UNAVAILABLE = 3
    TOO_SLOW = 4


class RankCommand(click.Command):
    """A command that runs on every rank.

    It gains `-n N`, which starts the ranks. The callback returns an ExitStatus, the same on all
    ranks, or None for success. An MpicollError becomes a short message and its exit status.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        usage = "Start N ranks. Leave it out under mpirun or srun."
        self.params[:0] = [
            click.Option(["-n", "-np", "--ranks"], type=click.IntRange(1), metavar="N", help=usage),
            click.Option(["--launched"], is_flag=True, hidden=True),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["mpicoll.words"] = list(args)
        with _reporting_errors(ctx):
            return super().parse_args(ctx, args)

    def start_ranks(self, count: int, command: Sequence[str]) -> NoReturn:
        """Run `command` on `count` ranks, and exit as they do."""
        launch.exec_ranks(count, command)

    def run(self, ctx: click.Context) -> ExitStatus | None:
        """Start the ranks, or be one."""
        ranks, launched = ctx.params.pop("ranks"), ctx.params.pop("launched")
        _check_environment()
        if ranks and not launched:
            self.start_ranks(ranks, _rank_command(ctx, ranks))
        return super().invoke(ctx)

    def invoke(self, ctx: click.Context) -> None:
        with _reporting_errors(ctx):
            ctx.exit(int(self.run(ctx) or ExitStatus.OK))


def rank_command(name: str, cls: type[RankCommand] = RankCommand) -> Callable[..., click.Command]:
    """The decorator that makes a function a command of all ranks."""
    return click.command(name, cls=cls, context_settings={"show_default": True})


@contextmanager
def _reporting_errors(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        _refuse(ctx, error)
    except UnavailableError as error:
        echo(f"mpicoll: {error}", err=True)
        ctx.exit(ExitStatus.UNAVAILABLE)
    except MpicollError as error:
        # Every rank speaks, because rank 0 may be the one that is stuck or gone.
        click.echo(f"mpicoll: rank {_world_rank()}: {error}", err=True)
        ctx.exit(ExitStatus.FAILED)


class Names(click.ParamType):
    """Names separated by commas, in any of their spellings; `all` stands for all the `choices`."""

    name = "names"

    def __init__(self, choices: Iterable[str] = ()) -> None:
        self.choices = list(choices)

    def convert(self, value: Any, param: Any, ctx: Any) -> list[str]:
        names: list[str] = []
        for word in value.lower().replace(",", " ").split():
            if not (name := resolve(word, [*self.choices, "all"]) if self.choices else word):
                self.fail(f"{word!r} is not one of {', '.join(self.choices)}, all", param, ctx)
            names += self.choices if self.choices and name == "all" else [name]
        return list(dict.fromkeys(names)) or self.fail("give at least one name", param, ctx)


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
        if self.many and _is_grouped(value):
            self.fail(
                f"{value!r} could be one number or a list. Write one size without commas, "
                "and give each size of a list its unit, as in 100B,200B"
            )
        sizes = []
        for word in value.strip(", ").split(",") if self.many else [value]:
            found = re.fullmatch(r"(\d{1,15}(\.\d+)?) *([KMG]?)(?:I?B)?", word.strip().upper())
            size = float(found[1]) * _UNITS[found[3]] if found else 0
            if not found or size < 1 or (found[2] and not found[3]):
                self.fail(f"{word!r} is not a positive size such as 512, 64K or 1G", param, ctx)
            sizes.append(int(size))
        return sizes if self.many else sizes[0]


def _is_grouped(text: str) -> bool:
    """Whether commas in `text` may set off thousands. Powers of two are taken for a list."""
    if re.search(r"\d,0\d\d(?!\d)", text):
        return True
    whole = re.fullmatch(r" *(\d{1,3}(,\d{3})+) *[A-Za-z]* *", text)
    return bool(whole and any(int(part).bit_count() != 1 for part in whole[1].split(",")))


def joined(ctx: click.Context, param: click.Parameter, lists: Iterable[list[Any]]) -> list[Any]:
    """The callback that makes one list of a parameter's."""
    return list(dict.fromkeys(chain(*lists)))


def list_option(*names: str, **settings: Any) -> Any:
    """An option whose values are lists, which add up if it is repeated."""
    return click.option(*names, multiple=True, callback=joined, **settings)


class BackendNames(Names):
    """The names of installed backends."""

    def convert(self, value: Any, param: Any, ctx: Any) -> list[str]:
        names = super().convert(value, param, ctx)
        try:
            for name in names:
                registry.check_name(name)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return names


def _one_backend(ctx: click.Context, param: click.Parameter, lists: Iterable[list[str]]) -> Any:
    first, *others = joined(ctx, param, lists) or [None]
    if others:
        raise click.BadParameter(f"a run takes one backend, not {first} and {others[0]}")
    return first


backend_option = click.option(
    "--backend",
    type=BackendNames(),
    multiple=True,
    callback=_one_backend,
    metavar="NAME",
    help="By default MPICOLL_BACKEND, or the one for host arrays.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def format_size(nbytes: float) -> str:
    """Say a size as in '8 B' or '1.5 MiB'."""
    unit = max(
        (name for name in _UNITS if nbytes >= _UNITS[name]), key=_UNITS.__getitem__, default=""
    )
    return f"{nbytes / _UNITS[unit]:.4g} {unit}{'i' * bool(unit)}B"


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


def check_fits(comm: Communicator, nbytes: int, copies: int) -> None:
    """Refuse a size if some host lacks the memory for `copies` on each rank. Collective."""
    verdicts = comm.allgather_object(copies * nbytes * comm.local_size <= _host_memory())
    if False in verdicts:
        raise click.UsageError(
            f"a size of {format_size(nbytes)} needs {copies} times that on each rank, "
            f"which is more memory than {comm.hosts[verdicts.index(False)]} has"
        )


def _host_memory() -> int:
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
    if ranks * _BYTES_PER_RANK > _host_memory():
        raise click.UsageError(
            f"-n is the number of ranks, and this host lacks the memory for {ranks}. "
            "Start a job on several hosts with mpirun or srun"
        )
    # The ranks import from the working directory only if this process does.
    python = [sys.executable] if os.getcwd() in sys.path else [sys.executable, "-P"]
    words = [str(ctx.info_name), "--launched", *ctx.meta["mpicoll.words"]]
    return [*python, "-m", "mpicoll", *words]
