"""What has to be settled in a communicator's first nonblocking collective, with no rank waiting."""

import threading
from collections import deque
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from ..transport.waiting import Backoff
from . import extensions
from .calls import NONBLOCKING
from .route import Route


class Starter:
    """Learns on a thread whether MPI keeps the calls, makes the ring, and runs calls meanwhile."""

    def __init__(self, route: Route) -> None:
        route.is_beside_extension = extensions.any_loaded()
        self._found = np.array([route.is_beside_extension], np.intc)
        ask = NONBLOCKING["Allreduce"].on_mpi
        asking = ask(route.mpi, MPI.IN_PLACE, self._found, MPI.MAX)
        route.spare, duplicating = route.mpi.Idup()
        self._route, self._requests = route, [asking, duplicating]
        self.error: Exception | None = None
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], None], Callable[[], None]]] = deque()
        self._threads: list[threading.Thread] = []
        self.submit(self._settle, lambda: None)

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    @property
    def has_calls(self) -> bool:
        return any(job != self._settle for job, _ in tuple(self._jobs))

    def submit(self, job: Callable[[], None], announce: Callable[[], None]) -> None:
        """By the time of `announce`, the starter no longer counts the job."""
        with self._lock:
            self._jobs.append((job, announce))
            if len(self._jobs) == 1:
                thread = threading.Thread(target=self._run, name="mpicoll start", daemon=True)
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()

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
            while not MPI.Request.Testall(self._requests):
                backoff.idle("the first nonblocking collective of a communicator")
            route.is_beside_extension = bool(self._found[0])
            if route.ring is None and not route.is_beside_extension:
                route.open(route.spare)
        except Exception as error:
            self.error = error
