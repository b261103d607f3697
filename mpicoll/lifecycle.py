"""How a process ends: quietly when all is well, and taking the job with it when not.

MPI_Finalize waits for every rank, so after an error it would turn the report into a hang.
"""

import atexit
import ctypes
import faulthandler
import io
import operator
import os
import sys
import threading
import time
import traceback
from contextlib import redirect_stderr, suppress
from types import TracebackType
from typing import Any, NoReturn

from . import runtime
from .dispatch import progress, service
from .errors import MpicollError, PeerError
from .runtime import forks, job, mpi, watchdog
from .transport import ring
from .transport.waiting import Backoff

_INTERRUPTED = 130
_CLEANUP_TIME = 2.0
"""Seconds that other threads and exit handlers get after an uncaught exception."""
_OTHERS_TIME = 1.0
"""Seconds that the other ranks get to report a failure before this one ends the job."""
_LEAVING_TIME = 0.5
"""Seconds that a rank that is done waits for the others before it leaves that to MPI_Finalize."""

_owner = os.getpid()
"""The process that the hooks are for."""
_finalize_hook: int | None = None
_ended = False
_aborting = 0
"""The status with which mpi4py is going to abort the job, once the interpreter has gone."""
_fatal: BaseException | None = None


def refuse_forked_child() -> None:
    if _owner != os.getpid() and runtime.running_mpi():
        raise MpicollError("mpicoll cannot be used in a forked child of a rank")


def is_aborting() -> bool:
    """Whether this process is going to abort the job, so no exit handler may wait for others."""
    return bool(_aborting)


def install() -> None:
    """Set the hooks, once MPI is running."""
    global _finalize_hook
    if _finalize_hook is not None:
        return
    MPI = runtime.load_mpi()
    previous = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if _uncaught() is not error:
            previous(kind, error, trace)
        elif previous is sys.__excepthook__:
            with redirect_stderr(io.StringIO()) as shown:
                previous(kind, error, trace)
            _give_up(error, shown.getvalue())
        else:
            try:
                previous(kind, error, trace)
            finally:
                _give_up(error)

    sys.excepthook = on_exception
    # MPI deletes COMM_SELF's attributes first thing in MPI_Finalize, whoever calls it.
    _finalize_hook = MPI.Comm.Create_keyval(delete_fn=_on_finalize)
    MPI.COMM_SELF.Set_attr(_finalize_hook, True)
    _notice_abort_status(MPI)


def _notice_abort_status(MPI: Any) -> None:
    """That of `python -m mpi4py`. Without this hook, the exit first ends the calls under way."""

    def set_status(status: int) -> None:
        global _aborting
        _aborting = status
        real(status)

    real: Any = getattr(MPI, "_set_abort_status", None)
    if real is not None:
        MPI._set_abort_status = set_status


def abort(code: int) -> NoReturn:
    """End every rank of the job."""
    # An exit status has 8 bits, and 256 must not become success.
    code = operator.index(code) % 256 or int(code != 0)
    watchdog.flush_output()
    MPI = runtime.running_mpi()
    if _owner == os.getpid() and MPI and MPI.COMM_WORLD.size > 1:
        time.sleep(watchdog.OUTPUT_DELAY)
        MPI.COMM_WORLD.Abort(code)
    os._exit(code)


def _abort_last(status: int) -> None:
    """From an exit handler: abort after the other handlers have run and files have been closed."""
    global _aborting
    if runtime.running_mpi() is None:
        abort(status)
    from mpi4py.run import set_abort_status

    set_abort_status(_aborting := status)
    watchdog.flush_output()
    time.sleep(watchdog.OUTPUT_DELAY)
    # A finalizer may wait for other ranks, and by then no thread of Python's runs.
    job.have_hydra_abort(status, _CLEANUP_TIME)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(_CLEANUP_TIME, file=nowhere, exit=True)


def _uncaught() -> BaseException | None:
    """The exception that is ending this process, if that would leave other ranks waiting."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # Test runners and consoles also set these names, but catch the exception further down.
    if trace is None or trace.tb_frame.f_back is not None or _owner != os.getpid():
        return None
    # So does an extension that prints what was raised on a thread of its own.
    if trace.tb_frame.f_code.co_name not in ("<module>", "_run_module_as_main"):
        return None
    if sys.flags.inspect or hasattr(sys, "ps1"):
        return None
    if (MPI := runtime.running_mpi()) is not None:
        return error if MPI.COMM_WORLD.size > 1 else None
    unstarted = "mpi4py.MPI" not in sys.modules or not runtime.load_mpi().Is_initialized()
    return error if unstarted and job.is_hydra_rank() else None


def _give_up(error: BaseException, shown: str = "") -> None:
    """Announce an uncaught exception, and end the job soon whatever holds up the exit."""
    global _fatal
    if _fatal is None:
        _fatal = error
        watchdog.flush_output()
        _announce(f"uncaught {type(error).__name__}\n{shown}".rstrip())
        timer = threading.Timer(_CLEANUP_TIME, abort, [_status_for(error)])
        timer.daemon = True
        with suppress(RuntimeError):  # Late in Python's exit no thread can start.
            timer.start()


def _status_for(error: BaseException) -> int:
    return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1


def _announce(text: str) -> None:
    MPI = runtime.running_mpi()
    who = f"rank {MPI.COMM_WORLD.rank} on {MPI.Get_processor_name()}" if MPI else job.whoami()
    watchdog.say(f"{who} ends the job: {text}")


def _on_finalize(*_: object) -> None:
    if _owner == os.getpid() and (status := _aborting or _wind_down()):
        abort(status)


def _wind_down() -> int:
    """End the calls under way, and leave all rings. Returns 0, or the status to abort with."""
    global _ended
    if _ended:
        return 0
    _ended = True
    watchdog.flush_output()
    try:
        services = list(service.open_services)
        if not any([each.ring.broken for each in services]):
            service.close(services, at_exit=True)
        for each in services:
            if ring.doomed or each in service.open_services:
                each.ring.leave()
            else:
                each.stream.raise_unseen()
        _await_others()
    except BaseException as error:
        _announce(f"{type(error).__name__} at exit\n{traceback.format_exc().rstrip()}")
        return _status_for(error)
    if ring.doomed:
        _announce(ring.doomed[0])
        return 1
    progress.progress_thread.stop()
    # MPI may still read notices to ranks that had finished, after the interpreter has gone.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(ring.listening)))
    return 0


def _await_others() -> None:
    """Briefly, since they may be waiting for a later exit handler or finalizer of this rank."""
    backoff, check_at, has_signed_off = Backoff(), _LEAVING_TIME, False
    while not ring.doomed and not all(_is_quiet(family) for family in tuple(ring.listening)):
        backoff.idle("exit")
        waited = backoff.waited
        for each in ring.listening_rings() if waited >= _LEAVING_TIME / 5 else ():
            each.spread_farewells(is_last=waited >= check_at)
        if waited >= _LEAVING_TIME / 2 and not has_signed_off:
            # Halfway, so that the notices which are on their way can still be heard.
            has_signed_off, check_at = True, waited + _LEAVING_TIME / 2
            for family, rings in tuple(ring.listening.items()):
                family.sign_off(
                    {r for each in tuple(rings.values()) for r in each.correspondents()}
                )
        if waited >= check_at:
            check_at = waited + _LEAVING_TIME
            for each in ring.listening_rings():
                if dead := each.dead(each.others):
                    raise PeerError(f"{each.name(*dead)} died (its process is gone)")
            # A rank that still uses a ring has to hear that this one has left.
            if all(each.family.flush() or not each.staying for each in ring.listening_rings()):
                break
    backoff.restart()
    while ring.doomed and backoff.waited < _OTHERS_TIME:
        backoff.idle("exit")
        if not any(each.staying for each in ring.listening_rings()):
            return


def _is_quiet(family: ring.Family) -> bool:
    return not ring.listening.get(family) and family.flush()


def _after_fork() -> None:
    global _owner
    if runtime.running_mpi() is None and _finalize_hook is None:
        _owner = os.getpid()  # MPI has not started, so this process may yet be the rank.
    for each in service.open_services:
        each.stream.forked = True
        each.ring.disable(MpicollError, "this process is a forked child of the rank that made it")


def _before_threads_end() -> None:
    """For an exception that came before `install`, or went to a hook that replaced ours."""
    if (error := _uncaught()) is not None:
        _give_up(error)


def _at_exit() -> None:
    _before_threads_end()
    MPI = runtime.running_mpi()
    if _owner != os.getpid():
        if MPI:
            forks.disarm_finalizer(MPI.__file__)
    elif _fatal is not None:
        if isinstance(_fatal, PeerError):  # The rank at fault may not have said why yet.
            time.sleep(_OTHERS_TIME)
        with suppress(MpicollError):
            # Hydra lets the others wait for ever for a process that never started MPI.
            runtime.start_mpi(_CLEANUP_TIME)
        _abort_last(_status_for(_fatal))
    elif MPI and not _aborting:
        if _finalize_hook is not None:
            if status := _wind_down():
                return _abort_last(status)
            # mpi4py's own finaliser runs after the interpreter has gone, too late for Python.
            MPI.COMM_SELF.Delete_attr(_finalize_hook)
        mpi.finalize_last(MPI)


os.register_at_fork(after_in_child=_after_fork)
# Python has no public hook before it joins its threads. Without this one, or when imported during
# the exit, an exception that our sys.excepthook never saw ends the job once they have ended.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(_before_threads_end)  # type: ignore[attr-defined]
atexit.register(_at_exit)
