"""One ring's message engine as Python calls it, and the form of it that is interpreted."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import delivery, mpi_link, primitives
from .family import ENVELOPE, PAYLOAD
from .layouts import DTYPES, FIRST_CODE, axes_of, axis_length, code_of
from .state import ABANDONED
from .threads import SafeLock, uses_mpi
from .transfers import Box, Peer, Transfer

MISS: Any = NotImplemented
"""What a compiled call returns, having done nothing, to leave the whole call to Python."""
DRAIN_LIMIT = 4 << 30
"""The most bytes of messages that a ring holds before their receives are posted."""
attended: list[tuple[Callable[[], bool], "Core"]] = []
"""For compiled waits: the engines that have had asynchronous calls of late, each with its pass."""


def miss(*arguments: Any) -> Any:
    return MISS


class Front(NamedTuple):
    """What compiled calls need of the layer that makes results."""

    messages: Any
    work_type: type
    status_type: type
    adapters: dict[type, Any]
    described: dict[Any, Any]
    resume: Callable[[Transfer], Any]
    """Finishes a blocking call."""
    arm: Callable[[], None]
    """Has the progress thread look after the ring."""


class Core:
    """The steps are those of `delivery`, on this ring's box."""

    new_transfer: Callable[[], Transfer]
    post: Callable[[Transfer], object]
    withdraw: Callable[[Transfer], bool]
    advance: Callable[[Transfer | None, int], bool]
    wait: Callable[[Transfer], object]
    """Move messages for a while, if it `spins`."""
    attend: Callable[[], bool]
    """If it `spins`, the pass that a wait for something else makes."""
    survey: Callable[[list[Transfer]], object]
    clear: Callable[[list[Transfer]], bool]
    spins = False
    is_busy = True
    """Whether some transfer may be with MPI."""
    is_in_step = False
    """Whether a thread is half way through a step, so that the box's counts may miss a call."""
    is_interrupted = False
    """Whether the caller is a signal handler or a finalizer, on top of one of the steps."""
    exchange = exchange_pickles = plain_result = probe = is_plainly_done = staticmethod(miss)

    def __init__(self, ring: Any, box: Any) -> None:
        self.ring, self.box = ring, box
        self.ended: list[Any] = []
        box.rank, box.size, box.limit = ring.rank, ring.size, DRAIN_LIMIT
        _, box.envelope_tag, box.payload_tag = self.address_of(ring.rank)
        box.chunk_bytes = ring.settings.chunk(mpi_link.CHUNK_BYTES)
        box.inline_bytes = min(mpi_link.INLINE_BYTES, box.chunk_bytes)
        box.parcel_limit = min(mpi_link.PARCEL_BYTES, 4 * box.chunk_bytes)

    def address_of(self, rank: int) -> tuple[int, int, int]:
        member = self.ring.members[rank]
        return member.rank, member.tag(ENVELOPE), member.tag(PAYLOAD)

    def peer(self, rank: int) -> Peer:
        raise NotImplementedError

    def request_of(self, transfer: Transfer) -> Any:
        """As mpi4py has it."""
        return transfer.request

    def serve_calls(self, front: Front) -> None:
        """Set `exchange` and its like, where they can run compiled."""


def shape_of(layout: int, nbytes: int) -> tuple[int, ...]:
    """Of an array whose layout is not DESCRIBED."""
    elements = nbytes // DTYPES[code_of(layout)].itemsize
    return tuple([axis_length(layout, elements, axis) for axis in range(axes_of(layout))])


def _empty(layout: int, nbytes: int) -> np.ndarray:
    if code_of(layout) < FIRST_CODE:
        return np.empty(nbytes, np.uint8)
    return np.empty(shape_of(layout, nbytes), DTYPES[code_of(layout)])


class InterpretedCore(Core):
    """Where compiled steps rely on the GIL, these take a lock, and can be interrupted."""

    new_transfer = Transfer

    def __init__(self, ring: Any) -> None:
        super().__init__(ring, box := Box())
        box.state, box.ended, box.has_remote = ring.state, self.ended, ring.size > 1
        box.peers = defaultdict(Peer)
        box.active, box.posted, box.unclaimed = (defaultdict(int) for _ in range(3))
        box.context = primitives.Surroundings(ring.family, self.address_of, _empty)
        self._lock = SafeLock()
        self._inside: int | None = None
        self._put_off: deque[Transfer] = deque()
        self.post, self.advance = uses_mpi(self._post), uses_mpi(self._advance)
        self.withdraw = partial(self._step, delivery.withdraw)
        self.survey = partial(self._step, delivery.survey)
        self.clear = partial(self._step, delivery.clear)

    @property
    def is_in_step(self) -> bool:  # type: ignore[override]
        return self._inside is not None

    @property
    def is_interrupted(self) -> bool:  # type: ignore[override]
        return self._inside == threading.get_ident()

    @property
    def is_busy(self) -> bool:  # type: ignore[override]
        box = self.box
        return bool(box.active_count or (box.listener != 0 and box.listener.request != 0))

    def peer(self, rank: int) -> Peer:
        return self.box.peers.get(rank) or Peer()

    def _post(self, transfer: Transfer) -> None:
        self._put_off.append(transfer)
        self._step(_post_all, self._put_off)

    def _advance(self, awaited: Transfer | None, allowance: int) -> bool:
        box = self.box
        if self._put_off:
            self._step(_post_all, self._put_off)
        if box.is_shut:  # The lock may be lost, to a fork.
            return False
        with self._lock:
            # This much changes nothing, so Ctrl-C or a handler may come at any point.
            if not (self.is_busy or (box.has_remote and primitives.mpi_has_envelope(box))):
                return False
            moved = self._step(delivery.advance, awaited or 0, allowance)
        if self._put_off:
            self._step(_post_all, self._put_off)
        return bool(moved)

    def _step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            if self._inside is not None:
                return False
            try:
                self._inside = threading.get_ident()
                return function(self.box, *arguments)
            except BaseException:
                self.box.is_shut = self.box.state[ABANDONED] = 1  # It may be half updated.
                raise
            finally:
                self._inside = None


def _post_all(box: Box, transfers: deque[Transfer]) -> None:
    while transfers:
        delivery.post(box, transfers.popleft())
