"""An asynchronous mpicoll call as a torch.distributed.Work."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..dispatch import work as works
from ..transport.mailbox import Pending


class DistWork(dist.Work):
    """`call`, after which `tensors` hold the result."""

    def __init__(self, call: works.Work[Any], tensors: list[Any]) -> None:
        super().__init__()
        self._call = call
        self._tensors = tensors
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._call.wait(timeout.total_seconds() if timeout else None)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._call.done()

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

    def _outcome(self) -> Callable[[], list[Any]]:
        # Not a bound method: the collector cannot see a cycle that passes through a Future.
        call, tensors = self._call, self._tensors

        def outcome() -> list[Any]:
            call.wait()
            return tensors

        return outcome


class ReceiveWork(DistWork):
    """A receive, which can tell where its message came from."""

    def __init__(self, call: works.Work[Any], tensors: list[Any], receive: Pending) -> None:
        super().__init__(call, tensors)
        self._receive = receive

    def source_rank(self) -> int:
        self.wait()
        return self._receive.peer

    _source_rank = source_rank


class Finished(dist.Work):
    """A call that has been made in full."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True
