"""What a backend sees of a ring: `mpicoll.backend.Group`."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NoReturn, Protocol

import numpy as np

from ..backend import Call
from ..collectives import ALLGATHER, ALLGATHERV, Collective
from .family import COLLECTIVE, abandoned
from .ring import Ring
from .threads import uses_mpi
from .waiting import Wait

_BYTE = np.dtype(np.uint8)
_RECORD_BYTES = 184
_LENGTH_BYTES = 8
_INTERNAL_SIGNATURE = 1


class Bootstrap(Protocol):
    def attempt(self, call: Call, x: Any, out: Any) -> bool: ...


class RingGroup:
    def __init__(
        self,
        ring: Ring,
        bootstrap: Callable[["RingGroup"], Bootstrap],
        ranks: Sequence[int] | None = None,
    ) -> None:
        """`bootstrap` makes a backend that needs no set-up, to serve until `host` is replaced."""
        self.ring = ring
        self.ranks = tuple(range(ring.size) if ranks is None else ranks)
        """The ring's number for each rank of the group."""
        self.rank = self.ranks.index(ring.rank)
        self.size = len(self.ranks)
        self.hosts = tuple(ring.hosts[rank] for rank in self.ranks)
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.local_rank = self.hosts[: self.rank].count(self.hosts[self.rank])
        members = [ring.members[rank] for rank in self.ranks]
        self._addresses = [(member.rank, member.tag(COLLECTIVE)) for member in members]
        test = ring.family.MPI.Request.Testall
        self._test = test if ring.family.threaded else uses_mpi(test)
        self._bootstrap = bootstrap
        self.host = self._first_host = bootstrap(self)
        """Runs collectives on host arrays among these ranks."""

    def subset(self, ranks: Sequence[int]) -> "RingGroup":
        return RingGroup(self.ring, self._bootstrap, [self.ranks[rank] for rank in ranks])

    def transfer(
        self, sends: Iterable[tuple[int, np.ndarray]], receives: Iterable[tuple[int, np.ndarray]]
    ) -> None:
        requests: list[Any] = []
        receives = list(receives)
        try:
            if not self._begin(requests, sends, receives):
                self.wait(partial(self._test, requests))
            if receives and not self.ring.can_trust_receives():
                self.ring.check()
        except BaseException as error:
            self._cancel(requests[: len(receives)])
            self._abandon(requests, error)

    @uses_mpi
    def _cancel(self, receives: list[Any]) -> None:
        """Keep a rank that comes late from writing to arrays that the program has got back."""
        for request in filter(None, receives):
            with suppress(self.ring.family.MPI.Exception):
                request.Cancel()

    @uses_mpi
    def _begin(
        self,
        requests: list[Any],
        sends: Iterable[tuple[int, np.ndarray]],
        receives: Iterable[tuple[int, np.ndarray]],
    ) -> bool:
        mpi, addresses = self.ring.family.mpi, self._addresses
        tag = addresses[self.rank][1]
        for peer, data in receives:
            requests.append(mpi.Irecv(data.view(_BYTE), addresses[peer][0], tag))
        for peer, data in sends:
            requests.append(mpi.Isend(data.view(_BYTE), *addresses[peer]))
        return bool(self._test(requests))

    def wait(self, done: Callable[[], bool]) -> None:
        Wait(self.ring).until(done)

    def run_on_host(self, call: Call, x: np.ndarray | None, out: np.ndarray | None) -> None:
        if not self.host.attempt(call, x, out):
            raise RuntimeError(f"a backend's ranks disagree within {call.collective.name}")

    def allgather_object(self, value: Any) -> list[Any]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if self.host is self._first_host or self.local_size < self.size:
            return [pickle.loads(each) for each in self._allgather_over_mpi(data)]
        # Small values ride with their lengths, in one step.
        record = len(data).to_bytes(_LENGTH_BYTES, "little") + data[: _RECORD_BYTES - _LENGTH_BYTES]
        records = self._allgather(self._records, record.ljust(_RECORD_BYTES))
        lengths = [int.from_bytes(each[:_LENGTH_BYTES], "little") for each in records]
        if max(lengths) <= _RECORD_BYTES - _LENGTH_BYTES:
            return [pickle.loads(each[_LENGTH_BYTES:]) for each in records]
        call = self._allgather_call(lengths, ALLGATHERV)
        return [pickle.loads(each) for each in self._allgather(call, data)]

    @cached_property
    def _records(self) -> Call:
        return self._allgather_call([_RECORD_BYTES] * self.size, ALLGATHER)

    def _allgather_over_mpi(self, data: bytes) -> list[bytes]:
        """Bruck's way: after each round a rank holds the data of twice as many that follow it."""
        rank, size, held = self.rank, self.size, [data]
        while (distance := len(held)) < size:
            outgoing = pickle.dumps(held[: size - distance])
            held += pickle.loads(self._swap(outgoing, rank - distance, (rank + distance) % size))
        return held[size - rank :] + held[: size - rank]

    def _swap(self, outgoing: bytes, target: int, source: int) -> bytearray:
        """Send to `target`, and return the bytes from `source`, however many."""
        family, tag = self.ring.family, self._addresses[self.rank][1]
        requests: list[Any] = []
        incoming, status = bytearray(), family.MPI.Status()

        def advance() -> bool:
            nonlocal incoming
            if not requests:
                requests.append(family.mpi.Isend(outgoing, *self._addresses[target]))
            if not incoming:
                if not (message := family.mpi.Improbe(self._addresses[source][0], tag, status)):
                    return False
                requests.append(message.Irecv(incoming := bytearray(status.Get_count())))
            return bool(self._test(requests))

        step = advance if family.threaded else uses_mpi(advance)
        try:
            if not step():
                self.wait(step)
        except BaseException as error:
            self._abandon(requests, error)
        return incoming

    def _abandon(self, requests: list[Any], error: BaseException) -> NoReturn:
        abandoned.append(requests)
        if isinstance(error, self.ring.family.MPI.Exception):
            self.ring.give_up(error)
        raise error

    def _allgather(self, call: Call, data: bytes) -> list[memoryview]:
        joined = np.empty(call.receives[-1].stop, _BYTE)
        self.run_on_host(call, np.frombuffer(data, _BYTE), joined)
        view = joined.data
        return [view[part] for part in call.receives]

    def _allgather_call(self, lengths: list[int], collective: Collective) -> Call:
        ends = accumulate(lengths)
        receives = tuple(slice(end - n, end) for end, n in zip(ends, lengths, strict=True))
        sends = (slice(0, lengths[self.rank]),) * self.size
        return Call(collective, _BYTE, None, 0, sends, receives, max(lengths), _INTERNAL_SIGNATURE)
