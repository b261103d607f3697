"""Registering the "mpicoll" backend and the mpicoll:// rendezvous with torch.distributed."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from .. import runtime
from ..communicator import Communicator, by_id
from ..errors import UnavailableError
from ..runtime import torch_launchers, torchrun
from ..world import init
from . import patches
from .group import NAME, ProcessGroup
from .store import Store

_store: Store | None = None
"""The default group's. PyTorch's reference does not keep the Python half of it alive."""
_held: Communicator | None = None
_is_registered = False


def register() -> None:
    """Make "mpicoll" and mpicoll:// known to PyTorch, as importing mpicoll.torch does."""
    global _is_registered
    if not _is_registered:
        _is_registered = True
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        dist.register_rendezvous_handler(NAME, _rendezvous)
        patches.apply()


def _rendezvous(
    url: str, timeout: timedelta = dist.default_pg_timeout, **ignored: Any
) -> Iterator[tuple[Store, int, int]]:
    global _store
    asked = dict(parse_qsl(urlparse(url).query))
    place = int(asked.get("rank", -1)), int(asked.get("world_size", -1))
    torch_launchers.join_if_launched(runtime.load_mpi(), _seconds(timeout), *place)
    world = _world(*place)
    torchrun.set_variables(world)
    # Slower ranks may use the last store for as long as they have not come here.
    previous, _store = _store, Store(world)
    if previous is not None:
        previous.close()
    yield _store, world.rank, world.size


def _create(options: Any, pg_options: Any) -> ProcessGroup:
    if not options.global_ranks_in_group:
        rank, size = options.group_rank, options.group_size
    else:
        rank, size = dist.get_rank(), dist.get_world_size()
    ranks = options.global_ranks_in_group or range(size)
    if 0 not in by_id and len(ranks) < size:
        raise UnavailableError(
            "new_group: only the members get here, but all ranks must start MPI; call "
            'mpicoll.init() on every rank first, or use init_method="mpicoll://"'
        )
    timeout = _seconds(options.timeout)
    torch_launchers.join(runtime.load_mpi(), timeout, rank, size, options.store)
    comm = _world(rank, size).subgroup(ranks)
    assert comm is not None
    if options.timeout != dist.default_pg_timeout:
        comm.timeout = timeout
    return ProcessGroup(comm, options.store)


def _seconds(timeout: timedelta) -> float | None:
    return timeout.total_seconds() or None


def _world(rank: int, size: int) -> Communicator:
    """Ring 0, kept open for the life of the process: members alone make their subgroups."""
    global _held
    if _held is None or by_id.get(0) is not _held:
        _held = init()
    if rank not in (-1, _held.rank) or size not in (-1, _held.size):
        raise UnavailableError(
            f"PyTorch was given rank={rank}, world_size={size}, but MPI has this process as rank "
            f"{_held.rank} of {_held.size}, and a process has one world for life. Under "
            '`mpiexec -n N`, call init_process_group("mpicoll", init_method="mpicoll://") without '
            "rank and world_size. For some of the ranks, use new_group"
        )
    return _held
