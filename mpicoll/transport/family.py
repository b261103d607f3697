"""The private MPI communicator that a ring from `init` shares with all rings made from it.

Rings are told apart by tags. Making one therefore needs no blocking MPI call, so it obeys the
timeout, and their number is not bound by MPI's few thousand contexts.
"""

import ctypes
import pickle
import resource
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from ..errors import MpicollError
from ..runtime.watchdog import Patience, watched
from . import processes, threads

NOTICE_TAG = 0
_CREATE_TAG = 1
"""Some MPI libraries let MPI_Comm_create_group's own messages meet ordinary ones."""
COLLECTIVE, ENVELOPE, PAYLOAD = range(2, 5)
_TAGS_PER_PORT = 3
_IDLE_PROBES = 8
"""After so many quick probes in a row, MPI has nothing to do."""
_COLD_PROBES = 4
"""So many may be slow for no other reason than that the thread has slept."""
_SLOW_FACTOR = 3
_NO_PORT = -1
_DRIVE_NANOSECONDS = 300_000

abandoned: list[Any] = []
"""Requests that MPI may still complete, with their memory. Never freed."""


class Member(NamedTuple):
    """Where one rank of a ring is reached."""

    rank: int
    """In the family's communicator."""
    port: int
    """Its own number for the ring, which picks the tags that it receives on."""

    def tag(self, purpose: int) -> int:
        return self.port * _TAGS_PER_PORT + purpose


class Family:
    def __init__(self, MPI: Any, mpi: Any, timeout: float | None) -> None:
        """Take over `mpi`, a fresh duplicate which all ranks are known to have reached."""
        self.MPI = MPI
        self.mpi = mpi
        mpi.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank: int = mpi.rank
        self.threaded: bool = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        threads.restricted = not self.threaded
        is_main = threading.current_thread() is threading.main_thread() and MPI.Is_thread_main()
        self.is_open_to_main = self.threaded or (
            is_main and MPI.Query_thread() < MPI.THREAD_SERIALIZED
        )
        """Whether the main thread may call MPI at any moment."""
        host = MPI.Get_processor_name()
        with watched(Patience(f"init: rank {self.rank} on {host}", "inside MPI", timeout).check):
            node = mpi.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
            first_on_host = node.bcast(self.rank)
            node.Free()
            everyone = mpi.allgather((host, first_on_host, processes.identify()))
        self.hosts = _name_hosts([(name, first) for name, first, _ in everyone])
        self.processes: list[processes.Process] = [process for *_, process in everyone]
        neighbours = [process for process in self.processes if process.shares_kernel()]
        self.crowded = processes.are_crowded(neighbours)
        """Whether this machine's ranks outnumber its cores, here or in an earlier `init`."""
        processes.was_crowded |= self.crowded
        self._most_ports = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) // _TAGS_PER_PORT - 1
        self._timeout = timeout
        self._next_port = 0
        self._free_ports: list[int] = []
        self._numbers = count()
        self._sending: dict[int, tuple[Any, object]] = {}
        self._arriving = bytearray()
        self._inbox: dict[int, tuple[int, tuple[Any, ...]]] = {}
        self._inbox_key = 0
        self._signed_off: set[int] = set()
        self._notice_status = MPI.Status()
        self.is_listening = False
        self.lock = threads.SafeLock()
        self._idle_probe = min(self._time_probe() for _ in range(_IDLE_PROBES))

    @threads.uses_mpi
    def drive(self) -> bool:
        """Probe for as long as MPI seems to be moving some transfer. Returns whether it did.

        MPI works only while it is called, and nothing tells whether the program has left it
        anything to do, except that a probe then takes longer.
        """
        slow = quick = spent = 0
        switches = _context_switches()
        with self.lock, suppress(self.MPI.Exception):
            while self.mpi and quick < _IDLE_PROBES and spent < _DRIVE_NANOSECONDS:
                spent += (took := self._time_probe())
                self._idle_probe = min(self._idle_probe, took)
                is_slow = took > _SLOW_FACTOR * self._idle_probe
                if is_slow:  # An idle MPI may yield the core, and another thread may take the GIL.
                    before, switches = switches, _context_switches()
                    is_slow = switches == before
                slow, quick = slow + is_slow, 0 if is_slow else quick + 1
        return slow > _COLD_PROBES

    def _time_probe(self) -> int:
        began = time.perf_counter_ns()
        self.mpi.Iprobe(self.rank, _CREATE_TAG)
        return time.perf_counter_ns() - began

    def open_port(self) -> int:
        with self.lock:
            if self._free_ports:
                return self._free_ports.pop()
            if self._next_port == self._most_ports:
                raise MpicollError(
                    f"this MPI has tags for {self._most_ports} open rings; close some"
                )
            self._next_port += 1
            return self._next_port - 1

    @threads.uses_mpi
    def release_port(self, port: int) -> None:
        """Allow reuse of `port`, to which nobody sends any more, unless MPI fails to empty it."""
        with self.lock, suppress(self.MPI.Exception):
            for purpose in (ENVELOPE, PAYLOAD):
                while self.take(Member(self.rank, port).tag(purpose)) is not None:
                    pass
            self._free_ports.append(port)

    @threads.uses_mpi
    def communicator_of(self, ranks: list[int]) -> Any:
        """A new MPI communicator, for `ranks` that are all about to ask for it."""
        whole = self.mpi.Get_group()
        part = whole.Incl(ranks)
        try:
            who = f"to_mpi4py: rank {self.rank} on {self.hosts[self.rank]}"
            with watched(Patience(who, "inside MPI", self._timeout).check):
                return self.mpi.Create_group(part, _CREATE_TAG)
        finally:
            part.Free()
            whole.Free()

    @property
    def finished(self) -> bool:
        """Whether no ring and no send needs the communicator any more."""
        return len(self._free_ports) == self._next_port and not self._sending

    def take(self, tag: int) -> tuple[int, bytearray] | None:
        """The sender and bytes of the next small message with `tag`, if one has come."""
        with self.lock:
            message = self.mpi.Improbe(self.MPI.ANY_SOURCE, tag, status := self.MPI.Status())
            if message is None:
                return None
            data = bytearray(status.Get_count())
            message.Recv(data)
            return status.source, data

    @threads.uses_mpi
    def notify(self, member: Member, *notice: Any) -> None:
        """Send a notice without waiting for it to leave.

        MPI fails in this when a rank is gone, which the ring's own calls report.
        """
        if member.rank in self._signed_off:
            return
        data = pickle.dumps((member.port, notice))
        with self.lock, suppress(self.MPI.Exception):
            if not self._has_left(request := self.mpi.Isend(data, member.rank, NOTICE_TAG)):
                self.finish_later(request, data)

    def sign_off(self, ranks: Iterable[int]) -> None:
        """Ask for no more notices. Of any that MPI_Finalize finds, UCX warns on standard output."""
        for rank in ranks:
            self.notify(Member(rank, _NO_PORT), self.rank)

    def finish_later(self, request: Any, data: object) -> None:
        """Keep `data` until `flush` finds that the send `request` has ended."""
        self._sending[next(self._numbers)] = request, data

    @threads.uses_mpi
    def flush(self) -> bool:
        """Whether all notices have left."""
        with self.lock:
            for key, (request, _) in tuple(self._sending.items()):
                if not self._has_left(request):
                    break
                self._sending.pop(key, None)
            return not self._sending

    def _has_left(self, request: Any) -> bool:
        with suppress(self.MPI.Exception):
            return bool(request.Test())
        return False

    def take_in_notices(self) -> None:
        """Learn who has signed off. Needs the lock."""
        if not self.is_listening:
            with suppress(self.MPI.Exception):
                try:
                    self.is_listening = True
                    for _ in range(2):  # Some libraries take messages in only after a failed probe.
                        self.notices()
                finally:
                    self.is_listening = False

    def notices(self) -> dict[int, tuple[int, tuple[Any, ...]]]:
        """The port and content of each notice that has come, until the caller deletes it.

        Wherever an exception ends this, the next call takes up the notice that it was at.
        """
        status = self._notice_status
        while True:
            if any(self._arriving[:1]):  # No pickle begins with a zero.
                port, notice = pickle.loads(self._arriving)
                if port == _NO_PORT:
                    self._signed_off.update(notice)
                else:
                    self._inbox[self._inbox_key] = port, notice
                self._arriving, self._inbox_key = bytearray(), self._inbox_key + 1
            if not self.mpi.Iprobe(self.MPI.ANY_SOURCE, NOTICE_TAG, status):
                return self._inbox
            self._arriving = bytearray(status.Get_count())
            self.mpi.Recv(self._arriving, status.source, NOTICE_TAG)


@cache
def mpi_function(MPI: Any, name: str) -> int:
    """The address of one of the library's C functions."""
    # A look-up in mpi4py's extension goes on into the libraries that it is linked with.
    function = getattr(ctypes.CDLL(MPI.__file__), f"MPI_{name}")
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _context_switches() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


def _name_hosts(places: list[tuple[str, int]]) -> tuple[str, ...]:
    """A name for each rank's host. Hosts that call themselves the same get a number."""
    names: dict[tuple[str, int], str] = {}
    seen: dict[str, int] = {}
    for place in places:
        if place not in names:
            name = place[0]
            seen[name] = seen.get(name, 0) + 1
            names[place] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return tuple(names[place] for place in places)
