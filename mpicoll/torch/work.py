"""An asynchronous mpicoll call as a torch.distributed.Work."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..dispatch.work import WAITING, Work
from ..transport.waiting import Backoff
from .profiling import recorded
from .profiling import state as profiler

_start_base = dist.Work.__init__
_FUTURE_TIME = 5.0
"""Seconds that a future may lag its call. The thread that is to complete it may be the waiter."""


class DistWork(dist.Work):
    """`call`, after which, and after `finish`, `tensors` hold the result."""

    _future: Any = None

    def __init__(
        self, call: Work[Any], tensors: list[Any], finish: Callable[[], object] | None = None
    ) -> None:
        _start_base(self)
        self._call, self._tensors, self._finish = call, tensors, finish

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if profiler._is_profiler_enabled:
            recorded("wait", self._call.wait, seconds)
        else:
            self._call.wait(seconds)
        if self._finish is not None:
            self._finish()
        if self._future is not None:
            self._await_future()
        return True

    def source_rank(self) -> int:
        self.wait()
        if (source := self._call.source) is None:
            raise RuntimeError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        # A wait would count an error as seen.
        if (is_done := self._call.done()) and self._finish and self._call._error is None:
            with suppress(Exception):  # It is raised by wait().
                self.wait()
        elif is_done and self._future is not None:
            self._await_future()
        return is_done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        if self._future is not None:
            return self._future
        future = torch.futures.Future()
        if not (stream := self._call._stream).threaded:
            stream.drain()  # While C++ waits for the future, no thread could call MPI.
        if self.is_completed() and self.is_success():
            future.set_result(self._tensors)
            self._future = future
        else:
            # C++ callers see an error only if a callback raised it, not from set_exception.
            outcome = self._outcome()
            self._future = future.then(lambda _: outcome())
            self._call.add_done_callback(lambda _: future.set_result(None))
        return self._future

    def _await_future(self) -> None:
        """The thread that has ended the call completes the future a moment later."""
        if not self._future.done():
            backoff = Backoff()
            while not self._future.done() and backoff.waited < _FUTURE_TIME:
                backoff.idle(WAITING)

    def _outcome(self) -> Callable[[], list[Any]]:
        # Not a bound method: the collector cannot see a cycle that passes through a Future.
        call, tensors, finish = self._call, self._tensors, self._finish

        def outcome() -> list[Any]:
            call.wait()
            if finish is not None:
                finish()
            return tensors

        return outcome
