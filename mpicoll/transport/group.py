"""What a backend sees of a ring: `mpicoll.backend.Group`."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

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


class Host(Protocol):
    def attempt(self, call: Call, x: Any, out: Any) -> bool: ...


class RingGroup:
    def __init__(
        self,
        ring: Ring,
        bootstrap: Callable[["RingGroup"], Host],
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
        self._records = self._allgather_call([_RECORD_BYTES] * self.size, ALLGATHER)
        self._bootstrap = bootstrap
        self.host = bootstrap(self)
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
            abandoned.append(requests)
            if isinstance(error, self.ring.family.MPI.Exception):
                self.ring.give_up(error)
            raise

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
        # Small values ride with their lengths, in one step.
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        record = len(data).to_bytes(_LENGTH_BYTES, "little") + data[: _RECORD_BYTES - _LENGTH_BYTES]
        records = self._allgather(self._records, record.ljust(_RECORD_BYTES))
        lengths = [int.from_bytes(each[:_LENGTH_BYTES], "little") for each in records]
        if max(lengths) <= _RECORD_BYTES - _LENGTH_BYTES:
            return [pickle.loads(each[_LENGTH_BYTES:]) for each in records]
        call = self._allgather_call(lengths, ALLGATHERV)
        return [pickle.loads(each) for each in self._allgather(call, data)]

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
