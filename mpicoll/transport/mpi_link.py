"""Messages over MPI: an envelope, with the payload inside it if small and in chunks if not."""

import struct
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .family import ENVELOPE, PAYLOAD, Family, Member
from .mailbox import Envelope, Transfer

CHUNK_BYTES = 16 << 20
_INLINE_BYTES = 2048
_HEADER = struct.Struct("qqq")


class MpiLink:
    def __init__(
        self,
        family: Family,
        members: Sequence[Member],
        rank: int,
        chunk: int,
        can_trust_receives: Callable[[], bool],
    ) -> None:
        self._can_trust_receives = can_trust_receives
        self._family = family
        self._members = members
        self._me = members[rank]
        self._peer_at = {member.rank: peer for peer, member in enumerate(members)}
        self._chunk = chunk
        self._inline = min(_INLINE_BYTES, chunk)
        self._sent: Counter[int] = Counter()
        self._seen: Counter[int] = Counter()
        self._unfetched: dict[int, bytearray] = {}
        self._behind: dict[int, deque[bytearray]] = {}

    def post(self, peer: int, envelope: Envelope, payload: np.ndarray) -> Transfer:
        member, mpi = self._members[peer], self._family.mpi
        inline = envelope.nbytes <= self._inline
        header = _HEADER.pack(envelope.tag, envelope.nbytes, len(envelope.layout))
        head = header + envelope.layout + (payload.tobytes() if inline else b"")
        self._sent[peer] += 1
        request = mpi.Isend(head, member.rank, member.tag(ENVELOPE))
        while not request.Test():
            yield False
        if not inline:
            # Synchronous, so that no payload is ever left inside MPI with no receive for it.
            yield from self._in_chunks(mpi.Issend, payload, member.rank, member.tag(PAYLOAD))

    def poll(self) -> tuple[int, Envelope] | None:
        for peer, heads in self._behind.items():
            if peer not in self._unfetched:
                head = heads.popleft()
                if not heads:
                    del self._behind[peer]
                return self._open(peer, head)
        while (taken := self._family.take(self._me.tag(ENVELOPE))) is not None:
            peer, head = self._peer_at[taken[0]], taken[1]
            if peer not in self._unfetched:
                return self._open(peer, head)
            self._behind.setdefault(peer, deque()).append(head)
        return None

    def fetch(self, peer: int, payload: np.ndarray) -> Transfer:
        if len(payload) > self._inline:
            source, tag = self._members[peer].rank, self._me.tag(PAYLOAD)
            yield from self._in_chunks(self._family.mpi.Irecv, payload, source, tag)
            while not self._can_trust_receives():
                yield False
        else:
            payload.data[:] = self._unfetched[peer]
        del self._unfetched[peer]

    def sent(self, peer: int) -> int:
        return self._sent[peer]

    def is_exhausted(self, peer: int, sent: int) -> bool:
        return self._seen[peer] >= sent

    def _open(self, peer: int, head: bytearray) -> tuple[int, Envelope]:
        tag, nbytes, layout_bytes = _HEADER.unpack_from(head)
        end = _HEADER.size + layout_bytes
        self._seen[peer] += 1
        self._unfetched[peer] = head[end:]
        return peer, Envelope(tag, nbytes, bytes(head[_HEADER.size : end]))

    def _in_chunks(
        self, begin: Callable[..., Any], payload: np.ndarray, rank: int, tag: int
    ) -> Transfer:
        for start in range(0, len(payload), self._chunk):
            request = begin(payload[start : start + self._chunk], rank, tag)
            fresh = True
            while not request.Test():
                yield fresh
                fresh = False
