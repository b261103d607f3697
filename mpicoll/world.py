"""Where a program gets its rings."""

import threading
from typing import Any, Literal

from . import lifecycle, runtime
from .communicator import Communicator, by_id
from .dispatch import creation
from .errors import MpicollError
from .settings import UNSET, Settings

_starting = threading.Lock()
_lock = threading.Lock()


def init(
    mpi_comm: Any = None,
    *,
    backend: str = UNSET,
    timeout: float | None = UNSET,
    fallback: bool = UNSET,
    device_order: Literal["exact", "vendor"] = UNSET,
) -> Communicator:
    """Ring 0, of all ranks, or with an mpi4py communicator a new ring of its ranks. Collective.

    `backend` defaults to MPICOLL_BACKEND or "auto", `timeout` to MPICOLL_TIMEOUT or 1800 seconds,
    and `fallback` to True. Ring 0 is shared, and stays open until each `init` has had its `close`.
    `device_order` defaults to MPICOLL_DEVICE_ORDER or "exact", with which device arrays reduce to
    the same bits as host arrays; with "vendor", the vendor's library picks the order.
    """
    given = {
        "backend": backend,
        "timeout": timeout,
        "fallback": fallback,
        "device_order": device_order,
    }

    def choose() -> Settings:
        return Settings.from_environment().given(**given)

    lifecycle.refuse_forked_child()
    with _starting:
        MPI = runtime.start_mpi(timeout, mpi_comm)
        lifecycle.install()
    if mpi_comm is not None and not (isinstance(mpi_comm, MPI.Intracomm) and mpi_comm):
        raise TypeError(f"init: mpi_comm must be a live mpi4py intracommunicator, got {mpi_comm!r}")
    if mpi_comm is not None:
        return Communicator(creation.from_mpi(MPI, mpi_comm, choose))
    with _lock:
        if 0 not in by_id:
            return Communicator(creation.from_mpi(MPI, None, choose))
        world = by_id[0]
        current = world._inherited()
        asked = current.given(**given)
        for name in given:
            if getattr(asked, name) != getattr(current, name):
                raise ValueError(
                    f"init: ring 0 is already open with {name}={getattr(current, name)!r}; "
                    f"for {name}={getattr(asked, name)!r} use mpicoll.init().dup({name}=...)"
                )
        world._users += 1
        return world


def get_comm(ring_id: int = 0) -> Communicator:
    """The open ring with `ring_id`."""
    try:
        return by_id[ring_id]
    except (KeyError, TypeError):
        if not by_id and ring_id == 0:
            raise MpicollError("no ring is open; call mpicoll.init() first") from None
        raise ValueError(
            f"unknown ring_id {ring_id!r}; the rings open on this rank are {sorted(by_id)}"
        ) from None
