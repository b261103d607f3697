"""The variables that torchrun gives its ranks, for jobs that MPI's launcher started."""

import os
import socket
from typing import Any


def set_variables(world: Any) -> None:
    """Set those that are missing, from the communicator of all ranks. Collective.

    Libraries on top of PyTorch read them, and silently work alone if they find none.
    """
    hosts = list(dict.fromkeys(world.hosts))
    address = "127.0.0.1" if len(hosts) == 1 else socket.gethostname()
    address, port = world.broadcast_object(
        (os.getenv("MASTER_ADDR") or address, os.getenv("MASTER_PORT") or _free_port())
        if world.rank == 0
        else None
    )
    variables = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": world.local_size,
        "GROUP_RANK": hosts.index(world.hosts[world.rank]),
        "GROUP_WORLD_SIZE": len(hosts),
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(v) for name, v in variables.items() if not os.getenv(name)})


def _free_port() -> int:
    with socket.socket() as unused:
        unused.bind(("", 0))
        return int(unused.getsockname()[1])
