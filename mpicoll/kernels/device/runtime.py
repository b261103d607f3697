"""One device of a vendor: selecting it, its streams and events, and its raw memory."""

import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np

from ...transport.waiting import Backoff
from .binding import DEFAULT_STREAM, Binding, VendorError

_IDLE_BYTES = 256 << 20
"""The most that a pool keeps for later, once it needs a block that it does not have."""
_SMALLEST_BLOCK = 512
_MOST_RELAYS = 16


class Watcher(Protocol):
    def check(self) -> None:
        """Raise if work that was queued on the device has failed."""


class Event:
    """A point in a stream."""

    __slots__ = ("_outcome", "device", "handle", "stream")

    def __init__(self, device: "Device", handle: int, stream: int) -> None:
        self.device, self.handle, self.stream = device, handle, stream
        self._outcome: bool | VendorError = False

    def __del__(self) -> None:
        self.device.spare_events.append(self.handle)

    def done(self) -> bool:
        """Whether the stream has passed it."""
        if self._outcome is False and (query := self.device.binding.query_event) is not None:
            with self.device:
                self._outcome = query(self.handle)
        if isinstance(self._outcome, VendorError):
            raise self._outcome
        return self._outcome

    def block(self) -> None:
        try:
            self._outcome = self.device.binding.block_on_event(self.handle)
        except VendorError as error:
            self._outcome = error


class Device:
    """`with device:` makes it the thread's current one, which the vendors' calls refer to."""

    def __init__(self, binding: Binding, ordinal: int) -> None:
        if not 0 <= ordinal < binding.count:
            raise ValueError(f"there is no {binding.kind}:{ordinal}; found {binding.count} devices")
        self.binding = binding
        self.ordinal = ordinal
        self.blocks = Pool(self, binding.allocate, binding.free)
        self.pinned = Pool(self, binding.allocate_pinned, binding.free_pinned)
        self.spare_events: list[int] = []
        self.spare_streams: list[int] = []
        """Frameworks tie memory to the streams they have seen, so these are reused, not freed."""
        self.watchers: dict[Watcher, None] = {}
        self._selection = _Selection()
        self._observed: dict[int, SimpleQueue[Event]] = {}
        self._relays: dict[int, int] = {}
        self._relaying = threading.Lock()

    def __str__(self) -> str:
        return f"{self.binding.kind}:{self.ordinal}"

    def __enter__(self) -> None:
        selection = self._selection
        if not selection.depth:
            selection.undo = self.binding.enter(self.ordinal)
        selection.depth += 1

    def __exit__(self, *exception: object) -> None:
        selection = self._selection
        selection.depth -= 1
        if not selection.depth and selection.undo is not None:
            selection.undo()

    def new_stream(self) -> int:
        try:
            return self.spare_streams.pop()
        except IndexError:
            with self:
                return int(self.binding.new_stream())

    def record(self, stream: int) -> Event:
        """The end of what `stream` has been given so far."""
        with self:
            try:
                handle = self.spare_events.pop()
            except IndexError:
                handle = self.binding.new_event()
            event = Event(self, handle, stream)
            self.binding.record(handle, stream)
            if self.binding.capture_blocks_events and stream != DEFAULT_STREAM:
                self._relay(handle, stream)
        if self.binding.query_event is None:
            self._observe(event)
        return event

    def hold(self, stream: int, until: Event) -> None:
        """Keep `stream` from going on before `until`. The host does not wait."""
        if stream != until.stream:
            with self:
                self.binding.stream_wait(stream, until.handle)

    def order(self, stream: int, after: int) -> None:
        """Have `stream` wait for what stream `after` has been given so far."""
        if stream != after:
            self.hold(stream, self.record(after))

    def wait(self, event: Event) -> None:
        """Have the host wait, open to Ctrl-C, to messages and to a ring's failure."""
        watchers, backoff = tuple(self.watchers), Backoff()
        while True:
            # Aborted work also ends, so the watchers have the last word.
            done = event.done()
            for watcher in watchers:
                watcher.check()
            if done:
                return
            backoff.idle(f"a wait for {self}")

    def _relay(self, event: int, stream: int) -> None:
        """Move an event to a stream that only waits for it, and that so is never captured."""
        with self._relaying:
            relays = self._relays
            if stream not in relays:
                is_full = len(relays) >= _MOST_RELAYS
                relays[stream] = relays.pop(next(iter(relays))) if is_full else self.new_stream()
            self.binding.stream_wait(relays[stream], event)
            self.binding.record(event, relays[stream])

    def _observe(self, event: Event) -> None:
        """A runtime that can only block on an event gets a thread for each stream to do so."""
        fresh: SimpleQueue[Event] = SimpleQueue()
        if (events := self._observed.setdefault(event.stream, fresh)) is fresh:

            def observe() -> None:
                with self:
                    while True:
                        fresh.get().block()

            threading.Thread(target=observe, name=f"mpicoll {self} events", daemon=True).start()
        events.put(event)


@cache
def device_of(binding: Binding, ordinal: int) -> Device:
    return Device(binding, ordinal)


class _Selection(threading.local):
    depth = 0
    undo: Callable[[], object] | None = None


class Block:
    """Memory from a pool, which gets it back once nothing refers to it."""

    def __init__(self, pool: "Pool", address: int, capacity: int) -> None:
        self.address, self.capacity = address, capacity
        self.exported = False
        """Whether another library has seen it, and may still be using it on a stream of its own."""
        self._pool = pool

    def __del__(self) -> None:
        # Freeing waits for the device, which is no business of whichever thread collects garbage.
        self._pool.returned.append((self.address, self.capacity, self.exported))


class _HostBytes:
    def __init__(self, block: Block, nbytes: int) -> None:
        self.block = block
        self.__array_interface__ = {
            "version": 3,
            "data": (block.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


class Pool:
    """The vendors' allocators are slow and stall the device, so blocks are used again.

    Device blocks belong to the default stream. Whoever uses a block on any other, or a pinned one
    at all, holds on to it until that work is done.
    """

    def __init__(
        self, device: Device, allocate: Callable[[int], int], free: Callable[[int], Any]
    ) -> None:
        self._device, self._allocate, self._free = device, allocate, free
        self.returned: deque[tuple[int, int, bool]] = deque()
        self._idle: dict[int, list[int]] = {}
        self._exported: list[int] = []
        self._in_use: deque[tuple[Event, np.ndarray]] = deque()
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> Block:
        grain = max(_SMALLEST_BLOCK, 1 << nbytes.bit_length() >> 4)
        capacity = max(1, -(-nbytes // grain)) * grain
        with self._lock:
            self._collect()
            if self._idle.get(capacity):
                return Block(self, self._idle[capacity].pop(), capacity)
            self.trim(_IDLE_BYTES)
            with self._device:
                try:
                    return Block(self, self._allocate(capacity), capacity)
                except VendorError:
                    self.trim()
                    return Block(self, self._allocate(capacity), capacity)

    def take_array(self, nbytes: int) -> np.ndarray:
        """Bytes of pinned memory."""
        with self._lock:
            # Bounds what a host that runs ahead of the device can pin.
            while sum(array.nbytes for _, array in self._in_use) > _IDLE_BYTES // 2 or (
                len(self._in_use) > 64
            ):
                self._device.wait(self._in_use[0][0])
                self._in_use.popleft()
        return np.asarray(_HostBytes(self.take(nbytes), nbytes))

    def keep(self, array: np.ndarray, until: Event) -> None:
        """Hold on to a pinned array that a stream has yet to read or write."""
        with self._lock:
            self._in_use.append((until, array))

    def trim(self, allowance: int = 0) -> None:
        """Free the idle blocks, if they come to more than `allowance` bytes."""
        with self._lock:
            self._collect()
            doomed, self._exported = self._exported, []
            if sum(size * len(blocks) for size, blocks in self._idle.items()) > allowance:
                doomed += [address for blocks in self._idle.values() for address in blocks]
                self._idle.clear()
            if doomed:
                with self._device:
                    self._device.wait(self._device.record(DEFAULT_STREAM))
                    for address in doomed:
                        self._free(address)

    def _collect(self) -> None:
        while self._in_use and self._in_use[0][0].done():
            self._in_use.popleft()
        while self.returned:
            address, capacity, exported = self.returned.popleft()
            (self._exported if exported else self._idle.setdefault(capacity, [])).append(address)
