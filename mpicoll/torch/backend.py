"""Registering the "mpicoll" backend and the mpicoll:// rendezvous with torch.distributed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from ..communicator import Communicator, by_id
from ..errors import UnavailableError
from ..runtime import torchrun
from ..world import init
from .group import NAME, ProcessGroup
from .store import Store

_store: Store | None = None
"""The default group's. PyTorch's reference does not keep the Python half of it alive."""


def register() -> None:
    """Make "mpicoll" and mpicoll:// known to PyTorch, as importing mpicoll.torch does."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        dist.register_rendezvous_handler(NAME, _rendezvous)


def _rendezvous(url: str, **ignored: Any) -> Iterator[tuple[Store, int, int]]:
    global _store
    world = _world()
    asked = dict(parse_qsl(urlparse(url).query))
    _require_place(world, int(asked.get("rank", -1)), int(asked.get("world_size", -1)))
    _close_store()
    torchrun.set_variables(world)
    _store = Store(world)
    yield _store, world.rank, world.size


def _close_store() -> None:
    if _store is not None:
        _store.close()


def _create(options: Any, pg_options: Any) -> ProcessGroup:
    is_default = not options.global_ranks_in_group
    if is_default:
        rank, size = options.group_rank, options.group_size
    else:
        rank, size = dist.get_rank(), dist.get_world_size()
    ranks = options.global_ranks_in_group or range(size)
    if 0 not in by_id and len(ranks) < size:
        raise UnavailableError(
            "new_group: only the members get here, but all ranks must start MPI; call "
            'mpicoll.init() on every rank first, or use init_method="mpicoll://"'
        )
    world = _world()
    _require_place(world, rank, size)
    comm = world.subgroup(ranks)
    assert comm is not None
    if options.timeout != dist.constants.default_pg_timeout:
        comm.timeout = options.timeout.total_seconds() or None
    return ProcessGroup(comm, options.store, _close_store if is_default else None)


_held: Communicator | None = None


def _world() -> Communicator:
    """Ring 0, kept open for the life of the process: members alone make their subgroups."""
    global _held
    if _held is None or by_id.get(0) is not _held:
        _held = init()
    return _held


def _require_place(world: Communicator, rank: int, size: int) -> None:
    if rank not in (-1, world.rank) or size not in (-1, world.size):
        raise UnavailableError(
            f"PyTorch was given rank={rank}, world_size={size}, but MPI has this process as rank "
            f"{world.rank} of {world.size}. Start the job with `mpiexec -n N python script.py` in "
            "place of torchrun or torch.multiprocessing.spawn, and call "
            'init_process_group("mpicoll", init_method="mpicoll://") without rank and world_size'
        )
