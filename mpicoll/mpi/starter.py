"""Making a communicator's ring in the background, if its first collective is nonblocking."""

import threading
from collections import deque
from collections.abc import Callable

from mpi4py import MPI

from ..transport.waiting import Backoff
from . import extensions
from .route import Route, most_of

IS_UNSAFE = MPI.get_vendor()[0] == "Open MPI"
"""Its Idup goes on making collectives on the communicator, which then meet the program's. Nor
would Create_group do, whose messages it lets the program's own receives take."""


class Starter:
    """Makes the spare and the ring on a thread, and runs the calls meanwhile."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.error: Exception | None = None
        self._has_extension = extensions.any_loaded()
        route.spare, self._duplicating = route.mpi.Idup()
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], None], Callable[[], None]]] = deque()
        self._threads: list[threading.Thread] = []
        self.submit(self._settle, lambda: None)
        for thread in self._threads if self._has_extension else ():
            thread.join(extensions.PATIENCE)

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def submit(self, job: Callable[[], None], announce: Callable[[], None]) -> None:
        """By the time of `announce`, the starter no longer counts the job."""
        with self._lock:
            self._jobs.append((job, announce))
            if len(self._jobs) > 1:
                return
        thread = threading.Thread(target=self._run, name="mpicoll start", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts none in an exit handler.
            self._run()
        else:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self) -> None:
        for thread in self._threads:
            thread.join()
        if self.error is not None:
            raise self.error

    def _run(self) -> None:
        has_more = True
        while has_more:
            job, announce = self._jobs[0]
            job()
            with self._lock:
                self._jobs.popleft()
                has_more = bool(self._jobs)
            announce()

    def _settle(self) -> None:
        route, backoff = self._route, Backoff()
        try:
            while not self._duplicating.Test():
                backoff.idle("the first collective of a communicator")
            route.open(route.spare)
            route.is_beside_extension = bool(most_of(route.spare, self._has_extension))
        except Exception as error:
            self.error = error
