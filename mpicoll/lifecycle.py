"""How a process ends: quietly when all is well, and taking the job with it when not.

MPI_Finalize waits for every rank, so after an error it would turn the report into a hang.
"""

import atexit
import os
import sys
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

from . import runtime
from .calls import messages, service
from .errors import MpicollError
from .rings import ring
from .rings.waiting import Backoff

_OUTPUT_DELAY = 0.3
"""Launchers drop output that is still on its way when the job is aborted."""
_INTERRUPTED = 130

_owner: int | None = None
"""The process that installed the hooks."""
_ended = False


def install() -> None:
    """Set the hooks, once MPI is running."""
    global _owner
    if _owner is not None:
        if _owner != os.getpid():
            raise MpicollError("mpicoll cannot be used in a forked child of a rank")
        return
    _owner = os.getpid()
    MPI = runtime.load_mpi()
    previous = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        fatal = _is_fatal()
        if fatal:
            _say(f"uncaught {kind.__name__}")
        try:
            previous(kind, error, trace)
        finally:
            if fatal:
                abort(_INTERRUPTED if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = on_exception
    os.register_at_fork(after_in_child=_disable_rings)
    # MPI deletes COMM_SELF's attributes first thing in MPI_Finalize, whoever calls it.
    keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: _wind_down())
    MPI.COMM_SELF.Set_attr(keyval, True)
    atexit.register(_drop_finalize_hook, keyval)


def abort(code: int) -> NoReturn:
    """End every rank of the job."""
    for output in (sys.stdout, sys.stderr):
        with suppress(Exception):
            output.flush()
    MPI = runtime.load_mpi()
    if _owner == os.getpid() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        time.sleep(_OUTPUT_DELAY)
        MPI.COMM_WORLD.Abort(code)
    os._exit(code)


def _is_fatal() -> bool:
    """Whether an uncaught exception here would leave other ranks waiting."""
    if _owner != os.getpid() or sys.flags.inspect or hasattr(sys, "ps1"):
        return False
    MPI = runtime.load_mpi()
    return not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1


def _say(text: str) -> None:
    MPI = runtime.load_mpi()
    where = f"rank {MPI.COMM_WORLD.rank} on {MPI.Get_processor_name()}"
    sys.stderr.write(f"mpicoll: {where} ends the job: {text}\n")


def _disable_rings() -> None:
    for each in service.open_services:
        each.stream.forked = True
        each.ring.disable(MpicollError, "this process is a forked child of the rank that made it")


def _drop_finalize_hook(keyval: int) -> None:
    # mpi4py's own finaliser runs after the interpreter has gone, too late for a Python hook.
    global _ended
    if _owner == os.getpid() and not runtime.load_mpi().Is_finalized():
        ended, _ended = _ended, True
        runtime.load_mpi().COMM_SELF.Delete_attr(keyval)
        _ended = ended


def _wind_down() -> None:
    """Leave all rings, and wait until their other members have too."""
    global _ended
    if _ended or _owner != os.getpid():
        return
    _ended = True
    try:
        services = list(service.open_services)
        if not _doom(services):
            service.close(services)
            messages.stop_courier()
        for each in services:
            each.stream.raise_unseen()
        backoff = Backoff()
        while ring.listening and not ring.doomed:
            backoff.idle("exit")
    except BaseException as error:
        _say(f"{type(error).__name__} at exit")
        traceback.print_exc()
        abort(1)
    if ring.doomed:
        _say(ring.doomed[0])
        abort(1)


def _doom(services: list[service.Service]) -> bool:
    return any(each.ring.broken for each in services) or bool(ring.doomed)


@atexit.register
def _at_exit() -> None:
    if _owner != os.getpid() or runtime.load_mpi().Is_finalized():
        return
    # A hook that replaced ours has shown the exception; test runners also set these names.
    trace = getattr(sys, "last_traceback", None)
    if trace is not None and trace.tb_frame.f_back is None and _is_fatal():
        _say(f"uncaught {type(sys.last_value).__name__}")
        abort(1)
    _wind_down()
    if runtime.started_here:
        runtime.load_mpi().Finalize()
