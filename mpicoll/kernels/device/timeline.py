"""The work that a ring has queued on devices: its order, and the watchdog that bounds it."""

import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple, NoReturn

from ...errors import CollectiveTimeoutError, MpicollError, PeerError
from ...runtime.watchdog import OUTPUT_DELAY, flush_output, say
from ...transport.ring import Ring, hear_notices
from . import launches
from .binding import VendorError
from .connection import VendorConnection
from .libraries import ArrayLibrary
from .memory import DeviceMemory
from .runtime import Device, Event

_TICK = 0.05
_LIVENESS_AFTER = 0.25
_NOTICE_SECONDS = 1.5
"""How long a failure waits for the program to make a call that can raise it."""
_BACKLOG = 256


class _Queued(NamedTuple):
    end: Event
    what: object
    kept: Any


class Timeline:
    """A ring's device calls run in the order in which they were made, whatever their streams."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.connections: list[VendorConnection] = []
        self.active: dict[Device, VendorConnection] = {}
        """The connections of the devices that the ring now uses."""
        self.libraries: dict[ArrayLibrary, None] = {}
        """Those whose arrays the ring has seen."""
        self.turn = threading.Lock()
        """Held from when ranks agree to use the vendor's library until this one has done so."""
        self._queued: deque[_Queued] = deque()
        self._lock = threading.Lock()
        self._progressed = time.monotonic()
        self._last: dict[Device, Event] = {}
        self._streams: dict[Device, int] = {}
        self._failed_at: float | None = None
        self._told = self._aborted = False

    @staticmethod
    def of(ring: Ring) -> "Timeline":
        with _registering:
            if ring not in _timelines:
                if not _timelines:
                    _start_watchdog()
                _timelines[ring] = Timeline(ring)
            return _timelines[ring]

    @staticmethod
    def find(ring: Ring) -> "Timeline | None":
        return _timelines.get(ring)

    def try_turn(self) -> bool:
        """Take `turn` and the process's launch lock for a message, if both are free."""
        if not self.turn.acquire(blocking=False):
            return False
        if not (locked := launches.try_lock(self)):
            self.turn.release()
        return locked

    def end_turn(self) -> None:
        launches.unlock(self)
        self.turn.release()

    def compute_streams(self) -> list[DeviceMemory]:
        """The memory, with its current stream, of each library that the ring has seen."""
        return [DeviceMemory(library) for library in tuple(self.libraries)]

    def stream_on(self, device: Device) -> int:
        """The ring's communication stream."""
        if device not in self._streams:
            self._streams[device] = device.new_stream()
        return self._streams[device]

    def follow(self, device: Device, stream: int) -> None:
        """Have `stream` wait for all of the ring's work so far."""
        if (last := self._last.get(device)) is not None and last.stream != stream:
            device.hold(stream, last)

    def add(self, device: Device, stream: int, what: object, kept: Any = None) -> Event:
        """Note that `what` has been queued on `stream`, and hold `kept` until it is done."""
        with self._lock:
            self.follow(device, stream)
            end = self._last[device] = device.record(stream)
            if not self._queued:
                self._progressed = time.monotonic()
            self._queued.append(_Queued(end, what, kept))
        if not self._aborted:
            device.watchers[self] = None
        if kept is not None or len(self._queued) > _BACKLOG:
            self._reap()
        return end

    def synchronize(self) -> None:
        for device, last in tuple(self._last.items()):
            device.wait(last)
        self._reap()
        self.check()

    def check(self) -> None:
        if self._failed_at is not None:
            self.ring.check()

    def close(self) -> None:
        """Wait for the queued work, or abort it if the ring is broken."""
        if _timelines.get(self.ring) is not self:
            return
        try:
            if not self.ring.broken:
                self.synchronize()
        finally:
            if self.ring.broken:
                self._abort()
            with _registering:
                del _timelines[self.ring]
            for device in self._last:
                device.watchers.pop(self, None)
            if self.ring.broken:
                _never_freed.append(self._queued)
            else:
                for device, stream in self._streams.items():
                    device.spare_streams.append(stream)

    def watch(self, now: float) -> None:
        """One look by the watchdog."""
        if self._failed_at is None:
            try:
                self._diagnose(now)
            except MpicollError as error:
                self._break(error)
        elif self._aborted:
            return
        elif self._told or self.ring.reported or self._blocked_since() is not None:
            self._abort()
        elif now - self._failed_at > _NOTICE_SECONDS:
            # Aborting would hand undefined results to code that no exception can reach.
            self._end_job("no call can raise that error")

    def _end_job(self, reason: str) -> NoReturn:
        say(f"{self.ring.name(self.ring.rank)} ends the job, as {reason}")
        flush_output()
        time.sleep(OUTPUT_DELAY)
        os._exit(1)

    def _diagnose(self, now: float) -> None:
        ring = self.ring
        for device in tuple(self._last):
            with device:
                device.binding.enter_watchdog()
        self._reap()
        if self._queued:
            since, what = self._progressed, self._oldest()
        elif (blocked := self._blocked_since()) is not None:
            since, what = blocked, (ring.last_calls() or ["a message"])[-1]
        else:
            return
        if now - since < _LIVENESS_AFTER:
            return
        if ring.family.threaded:  # The program may be waiting in its framework, and hear nothing.
            hear_notices(ring.family, f"{what} on the device")
        if (reason := ring.peers_failure) is not None:
            raise PeerError(f"{what}: while the device was waiting, {reason}")
        if dead := ring.dead(ring.others):
            raise PeerError(f"{what}: {ring.name(*dead)} died while the device was waiting for it")
        for connection in self.connections:
            connection.check_health()
        if ring.timeout is not None and now - since > ring.timeout:
            raise CollectiveTimeoutError(
                f"{what} on ring {ring.ring_id}: all ranks agreed on it, but the device of "
                f"{ring.name(ring.rank)} has made no progress for {ring.timeout:g} s, so a rank's "
                "device or network has stalled. If the job is only slow, raise comm.timeout or "
                "MPICOLL_TIMEOUT"
            )

    def _oldest(self) -> object:
        with self._lock:
            return self._queued[0].what if self._queued else "a call"

    def _blocked_since(self) -> float | None:
        return next(filter(None, (each.busy_since for each in self.connections)), None)

    def _reap(self) -> None:
        with self._lock:
            while self._queued and self._queued[0].end.done():
                self._queued.popleft()
                self._progressed = time.monotonic()

    def _break(self, error: MpicollError) -> None:
        self._told = self.ring.broken and self.ring.peers_failure is None
        say(f"{type(error).__name__}: {error}")
        if self.ring.family.threaded:
            self.ring.fail(error)
        else:  # MPI is not this thread's to use.
            self.ring.disable(type(error), str(error))
        self._failed_at = time.monotonic()

    def _abort(self) -> None:
        self._aborted = True
        for device in tuple(self._last):
            device.watchers.pop(self, None)
        for connection in self.connections:
            try:
                if not connection.abort():
                    self._end_job(f"a thread is stuck inside {connection.device.binding.title}")
            except VendorError as error:
                say(str(error))


_timelines: dict[Ring, Timeline] = {}
_registering = threading.Lock()
_never_freed: list[Any] = []
_watchdog: threading.Thread | None = None


def _start_watchdog() -> None:
    global _watchdog
    if _watchdog is None:
        _watchdog = threading.Thread(target=_watch, name="mpicoll watchdog", daemon=True)
        _watchdog.start()


def _watch() -> None:
    global _watchdog
    while True:
        time.sleep(_TICK)
        with _registering:
            if not (timelines := tuple(_timelines.values())):
                _watchdog = None
                return
        for timeline in timelines:
            timeline.watch(time.monotonic())
