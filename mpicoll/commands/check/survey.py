"""What a job runs on: its MPI library, its hosts and its backends."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from ... import runtime
from ..._version import __version__
from ...communicator import Communicator
from ...errors import UnavailableError
from ...kernels import registry
from ...runtime import launch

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
            reason = comm.explain(
                "allreduce", comm.memory().empty((1,), np.dtype(np.float32))
            ).reason
            yield BackendState(name, True, reason, tuple(registry.load(name).devices())), comm


def ranks_by_host(comm: Communicator) -> dict[str, list[int]]:
    """Each host's ranks, with the hosts in order of their first."""
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(comm.hosts):
        hosts.setdefault(host, []).append(rank)
    return hosts


def hosts(world: Communicator) -> list[dict[str, Any]]:
    """Each host's name, ranks, and the number of cores that they may run on. Collective."""
    cores = world.allgather_object(os.sched_getaffinity(0))
    return [
        {"name": name, "ranks": ranks, "cores": len(set().union(*(cores[r] for r in ranks)))}
        for name, ranks in ranks_by_host(world).items()
    ]


def software() -> dict[str, Any]:
    """This process's versions, MPI library and launcher."""
    try:
        mpiexec = launch.find_mpiexec()
    except UnavailableError:
        mpiexec = None
    MPI = runtime.start_mpi()
    levels = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    path = launch.library_path()
    return {
        "versions": {
            "mpicoll": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in _PACKAGES},
        },
        "mpi": {
            "library": launch.library_name(),
            "path": path and str(path),
            "thread_level": levels[MPI.Query_thread()],
            "mpiexec": mpiexec,
        },
        "started_by": launch.started_by(),
    }
