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
        self._jobs: deque[Callable[[], None]] = deque()
        self.submit(self._settle)

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    @property
    def has_calls(self) -> bool:
        return any(job != self._settle for job in tuple(self._jobs))

    def submit(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                self._thread = threading.Thread(target=self._run, name="mpicoll start", daemon=True)
                self._thread.start()

    def join(self) -> None:
        self._thread.join()
        if self.error is not None:
            raise self.error

    def _run(self) -> None:
        while True:
            self._jobs[0]()
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return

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
