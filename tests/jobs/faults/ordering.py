"""Puts steps in order where a sleep would not, since any process may be descheduled."""

import functools
import math
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from mpicoll.runtime import watchdog
from mpicoll.transport.census import Census
from mpicoll.transport.waiting import Backoff, Wait
from tests.harness.polling import eventually


def until(done):
    assert eventually(done, 30), "waited in vain"


def meet_in_folder(comm, folder, name):
    """Returns once all ranks need nothing more from MPI, which a barrier cannot promise."""
    marks = [Path(folder, f"{name}-{rank}") for rank in range(comm.size)]
    marks[comm.rank].touch()
    until(lambda: all(mark.exists() for mark in marks))


def once_waiting(action):
    """Within this context, call `action` when the main thread first waits inside mpicoll."""
    serve, actions = Backoff._serve, iter([action])

    def serve_after_action(*arguments):
        if threading.current_thread() is threading.main_thread():
            next(actions, bool)()
        return serve(*arguments)

    return patch.object(Backoff, "_serve", serve_after_action)


def only_silent(*absent):
    """Within this context, the search for missing ranks awaits an answer from all but `absent`."""
    advance = Census.advance

    def advance_patiently(census):
        for inquiry in tuple(census.under_way.values()):
            for first, (rest, _) in tuple(inquiry.awaited.items()):
                if first not in absent:
                    inquiry.awaited[first] = rest, math.inf
        advance(census)

    return patch.object(Census, "advance", advance_patiently)


@contextmanager
def stall_reports(comm, *absent):
    """Gives a list for this rank's reports on the wait that it is about to begin.

    No rank looks into the stall before all have waited long. The `absent` ones enter the context
    a second after all have looked, which leaves time for a wrong second report.
    """
    from mpi4py import MPI

    lines, inquire, mpi = [], Wait._inquire, MPI.COMM_WORLD
    all_wait, all_looked = (functools.cache(lambda: mpi.Ibarrier()) for _ in range(2))

    def inquire_together(wait):
        while not all_wait().Test():
            yield
        yield from inquire(wait)
        all_looked()

    if comm.rank in absent:
        until(all_wait().Test)
        until(all_looked().Test)
        time.sleep(1)
    with (
        patch.multiple(watchdog, REPORT_AFTER=0.3, say=lines.append),
        patch.object(Wait, "_inquire", inquire_together),
        only_silent(*absent),
    ):
        yield lines
    until(all_looked().Test)
