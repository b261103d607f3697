"""mpicoll's own threads, and how they reach an MPI that is below MPI_THREAD_MULTIPLE.

There they never call MPI. They hand each such step to whichever of the program's threads next
waits in mpicoll, and the program's threads take turns.
"""

import _thread
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from threading import get_ident
from typing import Any, TypeVar, cast

from ..errors import MpicollError

F = TypeVar("F", bound=Callable[..., Any])


class SafeLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock. With Python 3.14's own, Ctrl-C as a `with` begins leaves it held."""

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            with suppress(RuntimeError):  # The signal came while another thread had it.
                self.release()
            raise


restricted = False
"""Whether MPI runs below MPI_THREAD_MULTIPLE."""
_own: set[int] = set()
_handed: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
_mpi_turn = SafeLock()


def must_hand_over() -> bool:
    """Whether this thread may not call MPI."""
    return restricted and get_ident() in _own


def uses_mpi(function: F) -> F:
    """Have `function` run on a thread that may call MPI. Its callers must hold no lock."""

    @wraps(function)
    def on_allowed_thread(*arguments: Any) -> Any:
        if not restricted:
            return function(*arguments)
        if get_ident() in _own:
            _handed.append((outcome := Future[Any](), function, arguments))
            return outcome.result()
        with _mpi_turn:
            return function(*arguments)

    return cast(F, on_allowed_thread)


def run_handed() -> bool:
    """From a function that `uses_mpi`: run the steps handed over. Whether any got somewhere."""
    moved = False
    for _ in range(len(_handed)):
        if not _handed:  # A signal handler has run the rest.
            break
        outcome, function, arguments = _handed.popleft()
        try:
            result = function(*arguments)
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:
            outcome.set_exception(MpicollError(f"the call was ended by {type(error).__name__}"))
            raise
        else:
            outcome.set_result(result)
            moved |= result is not False
    return moved


class Worker:
    """A thread that starts when it is first needed, and sleeps while there is nothing to do."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self._work: Callable[[], None] | None = work
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._bell = threading.Lock()
        self._bell.acquire()

    def wake(self) -> bool:
        """Have the work done once more. False if no thread can start, as late in Python's exit."""
        if self._thread is None and not self._start():
            return False
        if self._bell.locked():
            with suppress(RuntimeError):  # Another thread rang first.
                self._bell.release()
        return True

    def stop(self) -> None:
        self._work = None
        if self._thread is not None:
            self.wake()
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _start(self) -> bool:
        # Whoever holds the lock is starting it, and may be this very thread, below a finalizer.
        if not self._starting.acquire(False):
            return True
        try:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                with suppress(RuntimeError):
                    thread.start()
                    self._thread = thread
        finally:
            self._starting.release()
        return self._thread is not None

    def _serve(self) -> None:
        _own.add(get_ident())
        while self._bell.acquire() and (work := self._work) is not None:
            try:
                work()
            except BaseException:  # Such as a callback's sys.exit. Later work must still run.
                logging.getLogger("mpicoll").exception("error on thread %s", self._name)
                self.wake()
        _own.discard(get_ident())
