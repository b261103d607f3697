"""`mpicoll info`: what a job runs on. It says what it can find, whatever else fails."""

import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import click
import numpy as np

from .. import runtime
from .._version import __version__
from ..communicator import Communicator
from ..errors import MpicollError, UnavailableError, name_ranks
from ..kernels import registry
from ..runtime import job, launch
from ..settings import UNSET
from ..world import init
from . import commandline as cli

TIMEOUT = 60.0
_PACKAGES = ("mpi4py", "numpy", "numba", "ml_dtypes")
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


@dataclass(frozen=True)
class BackendState:
    """Whether all ranks can use a backend, and why."""

    name: str
    usable: bool
    reason: str
    devices: tuple[str, ...] = ()
    """Those that rank 0 sees."""


def backends(world: Communicator) -> Iterator[tuple[BackendState, Communicator | None]]:
    """Start each backend in turn, and give it with a ring on it if it starts. Collective."""
    # A plug-in may be installed on some hosts only.
    installed = world.allgather_object(registry.names())
    for name in dict.fromkeys(name for names in installed for name in names):
        lacking = {world.hosts[rank] for rank, names in enumerate(installed) if name not in names}
        if lacking:
            yield BackendState(name, False, f"not installed on {', '.join(sorted(lacking))}"), None
            continue
        try:
            comm = world.dup(backend=name)
        except UnavailableError as error:
            reason = str(error).removeprefix(f"backend {name!r} cannot start: ")
            yield BackendState(name, False, reason), None
            continue
        with comm:
            choice = comm.explain("allreduce", comm.memory().empty((1,), np.dtype(np.float32)))
            devices = tuple(_attempt(registry.load(name).devices) or ())
            yield BackendState(name, True, choice.reason, devices), comm


def ranks_by_host(comm: Communicator) -> dict[str, list[int]]:
    """Each host's ranks, with the hosts in order of their first."""
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(comm.hosts):
        hosts.setdefault(host, []).append(rank)
    return hosts


def describe_hosts(world: Communicator) -> list[dict[str, Any]]:
    """Each host's name, ranks, and the number of cores that they may run on. Collective."""
    cores = world.allgather_object(os.sched_getaffinity(0))
    return [
        {"name": name, "ranks": ranks, "cores": len(set().union(*(cores[r] for r in ranks)))}
        for name, ranks in ranks_by_host(world).items()
    ]


def start(timeout: float | None = None) -> Communicator:
    """Ring 0 on the reference, which is trusted with the verdicts on the other backends."""
    usual = UNSET if os.getenv("MPICOLL_TIMEOUT", "").strip() else TIMEOUT
    return init(backend="reference", timeout=timeout or usual)


class _Answering(cli.RankCommand):
    def run(self, ctx: click.Context) -> cli.ExitStatus | None:
        try:
            return super().run(ctx)
        except (MpicollError, click.UsageError) as error:
            # Until MPI runs, a launcher's ranks cannot tell which of them is to speak.
            if isinstance(error, MpicollError) or not launch.started_by():
                _show(_software(launch.started_by()) | {"problem": str(error)}, **ctx.params)
            raise


@cli.rank_command("info", _Answering)
@cli.json_option
def info(as_json: bool) -> None:
    """Show the MPI library, the launcher, the hosts and which backends can be used."""
    launcher = launch.started_by()
    found: dict[str, Any] = {}
    try:
        world = start()
    except MpicollError as error:
        if not job.is_refusal(error):
            raise
        job.go_alone()
        found["problem"], world = str(error), start()
    with world:
        found |= {"hosts": describe_hosts(world)}
        found["backends"] = [asdict(each) for each, _ in backends(world)]
        with world.dup(backend="auto") as comm:
            found["auto"] = comm.backend
        if world.rank == 0:
            _show(_software(launcher) | found, as_json)


def _software(launcher: str | None) -> dict[str, Any]:
    versions = {"mpicoll": __version__, "python": platform.python_version()}
    versions |= {package: _attempt(version, package) or "unknown" for package in _PACKAGES}
    MPI, path = runtime.running_mpi(), _attempt(launch.library_path)
    levels = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS if MPI}
    mpi = {"library": _attempt(launch.library_name), "path": path and str(path)}
    mpi["thread_level"] = MPI and levels[MPI.Query_thread()]
    mpi["mpiexec"] = _attempt(launch.find_mpiexec)
    variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith("MPICOLL_")}
    return {"versions": versions, "mpi": mpi, "started_by": launcher, "environment": variables}


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:
        return None


def _show(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return cli.echo_json(found)
    mpi, places = found["mpi"], found.get("hosts", [])
    level = f", thread level {mpi['thread_level']}" if mpi["thread_level"] else ", not started"
    names = [name for _, name in sorted((r, h["name"]) for h in places for r in h["ranks"])]
    rows: list[list[Any]] = [
        ["versions", ", ".join(" ".join(pair) for pair in found["versions"].items())],
        ["MPI", mpi["library"] + level if mpi["library"] else "no library can be loaded"],
        ["library", mpi["library"] and (mpi["path"] or "linked into mpi4py")],
        ["mpiexec", mpi["library"] and (mpi["mpiexec"] or "none found for this library")],
        ["started by", found["started_by"] or "no launcher, so this is a world of one rank"],
        *(["setting", f"{name}={value}"] for name, value in found["environment"].items()),
        *(["host", f"{name_ranks(h['ranks'], names)}; cores: {h['cores']}"] for h in places),
        ["auto picks", "auto" in found and f"{found['auto']}, for arrays in host memory"],
        ["problem", found.get("problem")],
    ]
    cli.echo(cli.format_table([row for row in rows if row[1]]))
    rows = [["backend", "usable", "why"]]
    for state in found.get("backends", []):
        rows.append([state["name"], "yes" if state["usable"] else "no", state["reason"]])
        rows += [["", "", device] for device in state["devices"]]
    if places:
        cli.echo(f"\n{cli.format_table(rows)}")
