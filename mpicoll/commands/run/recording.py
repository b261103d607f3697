"""`--profile`, on each rank: wrappers that time calls. They add no communication to a call."""

import functools
import secrets
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

from ...communicator import Communicator
from ...transport.cores import miss

_LOCAL = {"abort", "close", "enqueue", "explain", "memory", "reject", "wait_comm", "wait_compute"}
_NOT_COLLECTIVE = ("send", "recv", "probe", "subgroup", "synchronize")
_MOST_SAMPLES = 1 << 16
SAMPLE_FIELDS = ("id", "row", "ranks", "began", "took")


@dataclass(slots=True)
class CallRecord:
    """A call of the program's that is under way."""

    name: str
    began: int
    reason: str | None = None
    """Why it went to MPI."""
    nbytes: int = 0
    sample: tuple[int, int] | None = None
    """An id that is the same on all the ranks in the call, and their number."""
    work: Any = None
    is_counted: bool = True


class Recorder:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, str | None], list[int]] = {}
        """By name and reason: the row's number, and its calls, bytes and nanoseconds."""
        self.samples = array("q")
        """SAMPLE_FIELDS of each collective whose id has no bit of `mask`."""
        self.mask = 0
        self._lock = threading.RLock()
        self._thread = threading.local()

    @property
    def frame(self) -> CallRecord | None:
        return getattr(self._thread, "frame", None)

    def timed(self, name: str, function: Callable[..., Any], nests: bool = False) -> Any:
        """`function`, recorded as `name` unless another call has made it."""

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            outer = self.frame
            if outer is not None and not nests:
                return function(*args, **kwargs)
            frame = self._thread.frame = CallRecord(name, time.monotonic_ns())
            try:
                return function(*args, **kwargs)
            finally:
                self._thread.frame = outer
                if frame.work is not None:
                    frame.work.add_done_callback(lambda _: self._add(frame))
                elif frame.is_counted or frame.reason:
                    self._add(frame)

        return timed

    def watch_rings(self) -> None:
        start = Communicator.__init__

        def start_and_wrap(ring: Communicator, *args: Any, **kwargs: Any) -> None:
            start(ring, *args, **kwargs)
            key, counts = ring.broadcast_object(secrets.randbits(60)), Counter[str]()
            for name in dir(Communicator):
                if name[0] != "_" and name not in _LOCAL and callable(getattr(ring, name)):
                    setattr(ring, name, self._ring_call(ring, name, key, counts))
            ring._run_for_mpi = self._ring_call(ring, "_run_for_mpi", key, counts)

        Communicator.__init__ = start_and_wrap  # type: ignore[assignment]

    def watch_mpi4py(self) -> None:
        """Before the methods are installed."""
        from mpi4py import MPI

        from ...mpi import shortcuts
        from ...mpi.installation import replace
        from ...mpi.methods import METHODS
        from ...mpi.route import Route
        from ...mpi.starter import Starter
        from ...transport.family import Family

        def note(reason: str) -> None:
            if (frame := self.frame) is not None and frame.name in left_as:
                frame.reason = reason

        def leave(route: Route, method: Any, arguments: Any, reason: str, mpi: Any) -> Any:
            note(reason)
            return leave_unnoted(route, method, arguments, reason, mpi)

        def carry_out(route: Route, method: Any, arguments: Any, call: Any, later: bool) -> Any:
            run = self.timed(method.nonblocking, carry_out_untimed, True) if later else None
            return (run or carry_out_untimed)(route, method, arguments, call, later)

        def always_left(function: Any, reason: str) -> Any:
            def left(*args: Any, **kwargs: Any) -> Any:
                note(reason)
                return function(*args, **kwargs)

            return functools.wraps(function)(left)

        leave_unnoted, carry_out_untimed = Route.leave, Route.carry_out
        open_ring = self._hidden(Route.open, nests=False)  # Else a part of the call that needs it.
        for name, wrapper in {"leave": leave, "carry_out": carry_out, "open": open_ring}.items():
            setattr(Route, name, wrapper)
        Starter._settle = self._hidden(Starter._settle)  # type: ignore[method-assign]
        Family.__init__ = self._hidden(Family.__init__)  # type: ignore[method-assign]
        # Calls that compiled code begins, or leaves to MPI, would go unrecorded.
        shortcuts.runs_votes = False
        Communicator._beginner = lambda *_: miss  # type: ignore[method-assign]
        left_as = set(METHODS) - {"Free", "Disconnect"}
        for name in left_as:
            # A nonblocking call is recorded when it runs, unless MPI takes it at once.
            method = self._uncounted(METHODS[name]) if name[0] == "I" else METHODS[name]
            METHODS[name] = self.timed(name, method)
        for cls in (MPI.Comm, MPI.Intracomm, MPI.Topocomm):
            for name, method in list(vars(cls).items()):
                if "neighbor_all" in name.lower():
                    reason = "mpicoll has no neighbourhood collectives"
                elif name.endswith("_init") and name.removesuffix("_init") in METHODS:
                    reason = "mpicoll has no persistent collectives"
                else:
                    continue
                left_as.add(name)
                replace(cls, name, self.timed(name, always_left(method, reason)))

    def _hidden(self, function: Callable[..., Any], nests: bool = True) -> Any:
        """`function`, whose calls are not the program's."""
        return self.timed("", self._uncounted(function), nests)

    def _uncounted(self, function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def uncounted(*args: Any, **kwargs: Any) -> Any:
            if (frame := self.frame) is not None and frame.name[:1] in ("", "I"):
                frame.is_counted = False
            return function(*args, **kwargs)

        return uncounted

    def _ring_call(self, ring: Communicator, name: str, key: int, counts: Counter[str]) -> Any:
        method, is_collective = getattr(ring, name), not name.startswith(_NOT_COLLECTIVE)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            frame = self.frame
            assert frame is not None
            if is_collective and frame.sample is None:
                counts[frame.name] += 1
                identity = hash((key, crc32(frame.name.encode()), counts[frame.name]))
                frame.sample = identity, ring.size
            result = method(*args, **kwargs)
            if kwargs.get("async_op") and frame.name == name:
                frame.work = result
            given = [*args[name == "_run_for_mpi" :], kwargs.get("x")][0]
            moved = _nbytes(given) or _nbytes(kwargs.get("out")) or _nbytes(result)
            frame.nbytes = max(frame.nbytes, moved)
            return result

        return self.timed(name, call)

    def _add(self, frame: CallRecord) -> None:
        took = time.monotonic_ns() - frame.began
        with self._lock:
            row = self.rows.setdefault((frame.name, frame.reason), [len(self.rows), 0, 0, 0])
            row[1:] = row[1] + 1, row[2] + (0 if frame.reason else frame.nbytes), row[3] + took
            if frame.sample is None or (frame.sample[0] >> 32) & self.mask:
                return
            self.samples.extend((frame.sample[0], row[0], frame.sample[1], frame.began, took))
            if len(self.samples) > _MOST_SAMPLES * len(SAMPLE_FIELDS):
                self.mask = 2 * self.mask + 1
                kept = np.array(self.samples).reshape(-1, len(SAMPLE_FIELDS))
                self.samples = array("q", kept[(kept[:, 0] >> 32) & self.mask == 0].tobytes())


def _nbytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(getattr(item, "nbytes", 0) for item in value)
    nbytes = len(value) if type(value) is bytes else getattr(value, "nbytes", 0)
    return nbytes if type(nbytes) is int else 0
