"""Giving MPI the world of ranks that torchrun, spawn or a launcher like them has started.

Rank 0 starts the process manager of pmi.py, and the others find it through PyTorch's store.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any

from ..errors import PeerError, UnavailableError
from .watchdog import Patience, flush_output, say

_KEY = "mpicoll/process manager"
_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_OUTER_LAUNCHERS = ("PMI_", "PMIX_", "MPI_LOCAL", "HYDI_", "MPICOLL_RANK_PID")
"""The beginnings of variables that are not meant for the ranks of a torchrun inside mpiexec."""
_CONNECTING_TIME = 10.0
_REPORTING_TIME = 2.0
"""Seconds that a rank outlives the job's first failure, which its launcher should see first."""
_SAVING_TIME = 30.0
"""The same for a rank that handles SIGTERM, and may be saving its work. torchrun allows as much."""
_REMEDY = "start the job with `mpicoll run -n N script.py` or `mpiexec -n N python script.py`"

_is_settled = False
"""Whether PyTorch has said which world this process is in."""
_stores: list[Any] = []
"""Rank 0 serves all stores on a port together, so none may close while a rank opens the next."""


def join_if_launched(MPI: Any, timeout: float | None, rank: int = -1, size: int = -1) -> None:
    """`join` the world that PyTorch's default group or its variables describe, if there is one."""
    if _is_placed(MPI) or "MPICOLL_RANK_PID" in os.environ:
        return
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        store = dist.group.WORLD.get_group_store()
        return join(MPI, timeout, dist.get_rank(), dist.get_world_size(), store)
    rank, size = _given_or(rank, "RANK"), _given_or(size, "WORLD_SIZE")
    has_address = os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT")
    if size == 1 and (_is_under_torchrun() or _is_spawned()):
        join(MPI, timeout, 0, 1, None)
    elif rank >= 0 and size > 1 and has_address and (dist or _is_under_torchrun()):
        _require_startable(MPI, size)
        from torch.distributed import rendezvous

        limit = {} if timeout is None else {"timeout": timedelta(seconds=timeout)}
        _stores.append(next(rendezvous("env://", rank, size, **limit))[0])
        join(MPI, timeout, rank, size, _stores[-1])
    elif _is_spawned():
        raise UnavailableError(
            "torch.multiprocessing.spawn does not tell a process about the others. First call "
            'init_process_group("mpicoll", "tcp://HOST:PORT", rank=i, world_size=N), or the same '
            'with "file://PATH". For a process that is alone on purpose, set WORLD_SIZE=1'
        )


def join(MPI: Any, timeout: float | None, rank: int, size: int, store: Any) -> None:
    """Have MPI start as `rank` of the `size` processes that share `store`. Collective.

    Does nothing if MPI has a launcher of its own.
    """
    global _is_settled
    if _is_placed(MPI):
        return
    if size > 1:
        _require_startable(MPI, size)
        link, lifeline = _meet(store, rank, size, timeout)
    if not MPI.Is_initialized():
        for name in [name for name in os.environ if name.startswith(_OUTER_LAUNCHERS)]:
            del os.environ[name]
    if size > 1:
        os.environ.update(PMI_FD=str(link.detach()), PMI_RANK=str(rank), PMI_SIZE=str(size))
        os.register_at_fork(after_in_child=lifeline.close)
        threading.Thread(
            target=_end_with_job, args=(lifeline, rank), name="mpicoll lifeline", daemon=True
        ).start()
        with suppress(AttributeError):
            threading._register_atexit(_end_worker, MPI, os.getpid())  # type: ignore[attr-defined]
    _is_settled = True


def _is_placed(MPI: Any) -> bool:
    """Whether MPI has its world, or will get it from the innermost launcher."""
    if _is_settled or MPI.Is_finalized() or (MPI.Is_initialized() and MPI.COMM_WORLD.size > 1):
        return True
    workers = sys.modules.get("multiprocessing")
    if _is_under_torchrun() or (workers and workers.parent_process()):
        return False
    is_in_srun = os.getenv("SLURM_STEP_NUM_TASKS", "1") != "1"
    return is_in_srun or any(name in os.environ for name in _RANK_VARIABLES)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _is_spawned() -> bool:
    return _frame_of("torch.multiprocessing.spawn", "_wrap") is not None


def _given_or(given: int, variable: str) -> int:
    text = os.getenv(variable, "").strip()
    return int(text) if given < 0 and text.isdecimal() else given


def _require_startable(MPI: Any, size: int) -> None:
    if (vendor := MPI.get_vendor()[0]) == "Open MPI":
        raise UnavailableError(
            f"{vendor} cannot join the {size} processes of torchrun, spawn or a launcher like "
            f"them. Either {_REMEDY}, or use MPICH in its place: `pip install mpich`"
        )
    if MPI.Is_initialized():
        raise UnavailableError(
            f"MPI was started before it could be told of the {size} processes of torchrun, spawn "
            "or a launcher like them. Import mpi4py.MPI only after init_process_group or "
            f"mpicoll.init, or {_REMEDY}"
        )


def _meet(store: Any, rank: int, size: int, timeout: float | None) -> list[socket.socket]:
    """MPI's connection to the process manager and the lifeline, once all ranks have theirs."""
    name = socket.gethostname()
    # Each torchrun is a host of its own: it may be in a container.
    host = (name, os.getenv("GROUP_RANK", ""))
    patience = Patience(f"init: rank {rank} on {name}", "to reach rank 0's host", timeout)

    def connect(first: str, port: int, secret: str) -> list[socket.socket]:
        places = ["localhost" if first == name else None, _host_of(store), first]
        greetings = [[secret, role, rank, size, host] for role in ("lifeline", "mpi")]
        return _connect([(each, port) for each in places if each], greetings)

    if rank == 0:
        # It connects first, so that it hears why if the others' start fails.
        if not (connections := connect(*(manager := (name, *_start_manager(size))))):
            raise PeerError("init: rank 0 cannot connect to its own host")
    else:
        while not (connections := connect(*json.loads(store.get(_KEY)))):
            patience.check()  # The key may be left from before a restart.
            time.sleep(0.2)
    lifeline, link = connections
    try:
        if rank == 0:
            store.set(_KEY, json.dumps(manager))
        while (failure := _next_line(lifeline, 1.0)) is None:
            patience.check()
        if failure:
            raise PeerError(f"init: {failure}")
    except BaseException:
        lifeline.close()
        link.close()
        raise
    finally:
        if rank == 0:
            with suppress(RuntimeError):
                store.delete_key(_KEY)
    return [link, lifeline]


def _start_manager(size: int) -> tuple[int, str]:
    """Its port, on which it listens until the ranks are there, and what they must tell it."""
    both = socket.has_dualstack_ipv6()
    family, secret = socket.AF_INET6 if both else socket.AF_INET, secrets.token_hex()
    with socket.create_server(("", 0), family=family, dualstack_ipv6=both) as listener:
        subprocess.run(
            [sys.executable, "-I", "-S", Path(__file__).with_name("pmi.py")],
            input=json.dumps([listener.fileno(), size, secret]).encode(),
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ranks may handle the signals that their group gets.
            check=True,
        )
        return listener.getsockname()[1], secret


def _host_of(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def _connect(addresses: list[tuple[str, int]], greetings: list[Any]) -> list[socket.socket]:
    """A connection for each greeting, to the first of `addresses` that answers; or none."""
    for address in addresses:
        made: list[socket.socket] = []
        with suppress(OSError):
            for greeting in greetings:
                made.append(connection := socket.create_connection(address, _CONNECTING_TIME))
                connection.sendall(json.dumps(greeting).encode() + b"\n")
                if connection.recv(1) != b"\n":
                    raise ConnectionError
                connection.settimeout(None)
            return made
        for connection in made:
            connection.close()
    return []


def _next_line(lifeline: socket.socket, timeout: float | None) -> str | None:
    lifeline.settimeout(timeout)
    line = b""
    try:
        while (byte := lifeline.recv(1)) not in b"\n":
            line += byte
    except TimeoutError:
        return None
    except OSError:
        byte = b""
    return line.decode() if byte else "rank 0's host or its process manager is gone"


def _end_with_job(lifeline: socket.socket, rank: int) -> None:
    """End this rank when another has failed. PyTorch's launchers do so only on that one's host."""
    failure = _next_line(lifeline, None)
    flush_output()
    time.sleep(_SAVING_TIME if callable(signal.getsignal(signal.SIGTERM)) else _REPORTING_TIME)
    flush_output()
    say(f"rank {rank} on {socket.gethostname()} exits, because {failure}")
    os._exit(1)


def _end_worker(MPI: Any, pid: int) -> None:
    """multiprocessing hides a worker's exception, and may skip the exit handlers."""
    worker = _frame_of("multiprocessing.process", "_bootstrap")
    if worker is None or pid != os.getpid() or not MPI.Is_initialized() or MPI.Is_finalized():
        return
    if status := worker.f_locals.get("exitcode"):
        flush_output()
        os._exit(status & 255 or 1)
    if not _frame_of("multiprocessing.spawn", "spawn_main"):
        MPI.Finalize()


def _frame_of(module: str, function: str) -> FrameType | None:
    """The innermost call of a function on this thread's stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            return frame
    return None
