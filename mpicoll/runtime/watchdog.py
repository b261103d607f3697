"""Bounding the few MPI calls that block, and from which no exception can return."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..errors import CollectiveTimeoutError, MpicollError

REPORT_AFTER = 60.0
"""Seconds without progress after which a rank says what it is waiting for."""
OUTPUT_DELAY = 0.3
"""Launchers drop output that is still on its way when the job is aborted."""
_PERIOD = 0.25
_libc = ctypes.CDLL(None)


def say(text: str) -> None:
    """Write to the real stderr in one piece, so that ranks' lines do not mix."""
    with suppress(Exception):
        assert sys.__stderr__ is not None
        sys.__stderr__.write(f"mpicoll: {text}\n")
        sys.__stderr__.flush()


def flush_output() -> None:
    """Write out what has been printed, by Python or by C, as the job may be ended from outside."""
    for output in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            output.flush()  # type: ignore[union-attr]
    _libc.fflush(ctypes.c_void_p.in_dll(_libc, "stdout"))


class Patience:
    """The time limit of a wait in which MPI does not tell who is missing."""

    def __init__(self, who: str, what: str, timeout: float | None) -> None:
        self._who, self._what, self._timeout = who, what, timeout
        self._since = time.monotonic()
        self._reported = False

    def check(self) -> None:
        waited = time.monotonic() - self._since
        if self._timeout is not None and waited >= self._timeout:
            raise CollectiveTimeoutError(
                f"{self._who} has waited {self._timeout:g} s for the other ranks {self._what}; "
                "MPI does not say which is missing. If the job is only slow, raise MPICOLL_TIMEOUT"
            )
        if waited >= REPORT_AFTER and not self._reported:
            self._reported = True
            say(f"{self._who} has waited {waited:.0f} s for the other ranks {self._what}")


@contextmanager
def watched(*checks: Callable[[], None]) -> Iterator[None]:
    """End the process, and with it the job, on Ctrl-C or as soon as one of `checks` raises."""
    over = threading.Event()
    thread = threading.Thread(target=_watch, args=(checks, over), name="mpicoll watchdog")
    with suppress(RuntimeError):  # Late in Python's exit no thread can start.
        thread.start()
    try:
        with interruptible():
            yield
    finally:
        over.set()
        if thread.is_alive():
            thread.join()


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C end the process while it is inside MPI, where Python's handler cannot run."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    swap = usual and threading.current_thread() is threading.main_thread()
    if swap:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if swap:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _watch(checks: tuple[Callable[[], None], ...], over: threading.Event) -> None:
    try:
        while not over.wait(_PERIOD):
            flush_output()
            for check in checks:
                check()
    except MpicollError as error:
        flush_output()
        say(f"{type(error).__name__}: {error}")
        time.sleep(OUTPUT_DELAY)
        os._exit(1)
