"""A torch.distributed.Store over MPI, so that rendezvous needs no address and no port.

mpicoll's groups do not use it. It is for what else a PyTorch program keeps in the default group's
store, such as the addresses of a `new_group(backend="gloo")`.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import runtime
from ..communicator import Communicator
from ..transport.waiting import Backoff

_SHORTEST_NAP, _LONGEST_NAP = 2e-4, 0.1


class _Table:
    """What rank 0 holds. No request waits, as that would hold up all others."""

    def __init__(self) -> None:
        self._store, self._lock = dist.HashStore(), threading.Lock()

    def answer(self, method: str, arguments: Sequence[Any]) -> Any:
        """The method's result or error. `get` gives a list, which is empty if the key is absent."""
        with self._lock:
            try:
                if method == "get":
                    return [self._store.get(*arguments)] if self._store.check(arguments) else []
                return getattr(self._store, method)(*arguments)
            except Exception as error:
                return error


class _Server:
    """Rank 0's thread that answers the others. MPI's blocking calls spin, so it polls."""

    def __init__(self, mpi_comm: Any, table: _Table) -> None:
        self._mpi_comm = mpi_comm
        self._table = table
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mpicoll store", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _serve(self) -> None:
        nap = _LONGEST_NAP
        while not self._stopped.wait(nap):
            nap = min(nap * 1.25, _LONGEST_NAP)
            # The first probe may only make MPI notice the message.
            while message := self._mpi_comm.improbe() or self._mpi_comm.improbe():
                rank, method, arguments = message.recv()
                self._mpi_comm.send(self._table.answer(method, arguments), rank)
                nap = _SHORTEST_NAP


class Store(dist.Store):
    """Keys and values that rank 0 of `world` holds. Collective to make."""

    def __init__(self, world: Communicator) -> None:
        super().__init__()
        self._world = world
        self._mpi_comm = world.to_mpi4py()
        self._table = _Table()
        self._asking = threading.Lock()
        self._owner: int | None = os.getpid()
        serves = world.rank == 0 and world.size > 1 and world._stream.threaded
        self._server = _Server(self._mpi_comm, self._table) if serves else None
        # MPI deletes COMM_SELF's attributes first thing in MPI_Finalize, whoever calls it.
        MPI = runtime.load_mpi()
        self._keyval = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._stop())
        MPI.COMM_SELF.Set_attr(self._keyval, True)
        atexit.register(self.close)

    def close(self) -> None:
        """Stop serving. Local."""
        if self._owner == os.getpid():
            MPI = runtime.load_mpi()
            MPI.COMM_SELF.Delete_attr(self._keyval)
            MPI.Comm.Free_keyval(self._keyval)
            self._mpi_comm.Free()
            atexit.unregister(self.close)

    def set(self, key: str, value: Any) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> bytes:
        return self._until(lambda: self._ask("get", key), self.timeout, f"the key {key!r}")[0]

    def add(self, key: str, value: int) -> int:
        return self._ask("add", key, value)

    def append(self, key: str, value: Any) -> None:
        self._ask("append", key, value)

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        return self._ask("compare_set", key, expected, desired)

    def delete_key(self, key: str) -> bool:
        return self._ask("delete_key", key)

    def check(self, keys: Sequence[str]) -> bool:
        return self._ask("check", keys)

    def num_keys(self) -> int:
        return self._ask("num_keys")

    # The names by which C++ looks for them.
    deleteKey, getNumKeys = delete_key, num_keys

    def list_keys(self) -> list[str]:
        return self._ask("list_keys")

    def has_extended_api(self) -> bool:
        return True

    def multi_set(self, keys: Sequence[str], values: Sequence[Any]) -> None:
        self._ask("multi_set", keys, values)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def queue_push(self, key: str, value: Any) -> None:
        self._ask("queue_push", key, value)

    def queue_len(self, key: str) -> int:
        return self._ask("queue_len", key)

    def queue_pop(self, key: str, block: bool = True) -> bytes:
        def popped() -> list[bytes]:
            try:
                return [self._ask("queue_pop", key, False)]
            except dist.QueueEmptyError:
                if block:
                    return []
                raise

        return self._until(popped, self.timeout, f"an item in the queue {key!r}")[0]

    def clone(self) -> "Store":
        return self

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._until(lambda: self.check(keys), timeout or self.timeout, f"the keys {list(keys)}")

    def _stop(self) -> None:
        self._owner = None
        if self._server is not None:
            self._server.stop()

    def _ask(self, method: str, *arguments: Any) -> Any:
        world = self._world
        if self._owner != os.getpid():
            raise dist.DistStoreError("the store is closed, or this process is a forked child")
        if world.size > 1 and not world._stream.threaded:
            raise dist.DistStoreError("the store of mpicoll:// needs MPI_THREAD_MULTIPLE")
        request = (method, arguments)
        answer = self._ask_rank_0(*request) if world.rank else self._table.answer(*request)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _ask_rank_0(self, method: str, arguments: Sequence[Any]) -> Any:
        def answered() -> Any:
            if not (message := self._mpi_comm.improbe(0)) and 0 in self._world._ring.left:
                raise dist.DistStoreError("rank 0, which holds the store, has exited")
            return message

        self._world._ring.watch(0)
        with self._asking:
            request = self._mpi_comm.isend((self._world.rank, method, arguments), 0)
            try:
                answer = self._until(answered, self.timeout, "rank 0's store").recv()
            except BaseException:
                _unanswered.append(request)
                self.close()  # A late answer would be taken for the next one.
                raise
            request.wait()
        return answer

    def _until(self, found: Callable[[], Any], timeout: timedelta, awaited: str) -> Any:
        backoff, seconds = Backoff(), timeout.total_seconds()
        while not (result := found()):
            if 0 < seconds < time.monotonic() - backoff.since:
                raise dist.DistStoreError(f"timeout after {seconds:g} s waiting for {awaited}")
            backoff.idle(f"a wait for {awaited}")
        return result


_unanswered: list[Any] = []
"""Sends whose memory MPI may still read."""
