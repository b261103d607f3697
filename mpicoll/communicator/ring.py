"""The Communicator: a ring's identity, its streams, new rings from it, and its end."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar

from .. import lifecycle
from ..arrays.memory import Memory
from ..dispatch import creation, service
from ..dispatch.engine import Engine
from ..dispatch.explain import explain
from ..dispatch.requests import Request
from ..dispatch.ring_ids import release_id
from ..dispatch.shared import empty
from ..dispatch.work import Work
from ..kernels.registry import Choice
from ..settings import UNSET, Settings, check_timeout
from .base import any_on_device
from .collectives import Collectives
from .messages import PointToPoint

T = TypeVar("T")

by_id: dict[int, "Communicator"] = {}
"""The open rings."""


class Communicator(Collectives, PointToPoint):
    """A ring of ranks, from `mpicoll.init`, `split`, `subgroup` or `dup`.

    Calls return their result, in `out` if that is given, and leave `x` alone unless it is `out`.
    With `async_op=True` they return a `Work` instead.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._users = 1
        self.rank: int = engine.ring.rank
        self.size: int = engine.ring.size
        self.ring_id: int = engine.ring.ring_id
        self.hosts: tuple[str, ...] = engine.ring.hosts
        """The host of each rank."""
        self.local_rank: int = engine.group.local_rank
        """This rank's place among the ring's ranks on its host."""
        self.local_size: int = engine.group.local_size
        self.backend: str = engine.backends.host_name
        """The backend for arrays in host memory."""
        by_id[self.ring_id] = self

    def __repr__(self) -> str:
        return f"<mpicoll ring {self.ring_id}: rank {self.rank} of {self.size}, {self.backend}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator cannot be pickled or copied; pass its ring_id instead")

    @property
    def timeout(self) -> float | None:
        """Seconds without progress after which a call on this rank fails; None for no limit."""
        return self._ring.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._ring.timeout = check_timeout(seconds)

    def empty(self, shape: Any, dtype: Any = float) -> Any:
        """A new NumPy array that the host's other ranks can reach without a copy. Collective."""
        return self._stream.call(empty, self._engine, shape, dtype)

    def memory(self, library: str | None = None) -> Memory:
        """How arrays get to and from the backend that this ring was asked for.

        On a device they can be those of `library`: "cupy", "torch" or "paddle".
        """
        return self._engine.backends.asked_for.memory_in(library)

    def wait_compute(self, *arrays: Any) -> None:
        """Have the ring's stream wait for what the compute stream of `arrays` has been given.

        With no arrays, that is the current stream of each library that the ring has seen.
        """
        self._ring.check()
        if self._concerns_devices(arrays):
            self._engine.devices.streams.wait_compute(arrays)

    def wait_comm(self, *arrays: Any) -> None:
        """Have the compute stream of `arrays` wait for the ring's. On the host it is the caller."""
        self._service.synchronize()
        if self._concerns_devices(arrays):
            self._engine.devices.streams.wait_comm(arrays)

    def enqueue(self, function: Callable[[], T], *arrays: Any) -> Work[T]:
        """Run `function` in order on the ring's stream. It may make blocking calls on the ring.

        If `arrays` are on a device, those calls follow what the compute stream has been given.
        """
        work: Work[T] = self._submit(function, arrays, nests=True)
        return work

    def synchronize(self) -> None:
        """Wait for this rank's asynchronous and queued calls, and raise any error not yet seen."""
        self._service.synchronize()
        if self._engine.uses_devices:
            self._engine.devices.timeline.synchronize()

    def reject(self, name: str, error: Exception) -> NoReturn:
        """For wrappers: raise `error` in place of collective `name`, and PeerError on the peers."""
        self._stream.call(self._engine.reject, name, error)
        raise AssertionError

    def explain(self, name: str, x: Any = None, *, op: str = "sum", **ignored: Any) -> Choice:
        """Which `.backend` would run call `name` on `x`, by which `.path`, and why. Local."""
        return explain(self._engine, name, x, op)

    def split(
        self, color: int | None, key: int = 0, *, ring_id: int | None = None
    ) -> "Communicator | None":
        """A ring of the ranks with the same `color`, ordered by `key`, then rank. Collective."""
        arguments = (self._engine, "split", color, key, ring_id, self._inherited)
        return _wrapped(self._stream.call(creation.split, *arguments))

    def subgroup(
        self, ranks: Iterable[int], *, ring_id: int | None = None
    ) -> "Communicator | None":
        """A ring of `ranks`, in that order. Only they take part; others get None at once."""
        return _wrapped(creation.subgroup(self._ring, self._messages, ranks, ring_id))

    def dup(
        self,
        *,
        backend: str = UNSET,
        timeout: float | None = UNSET,
        fallback: bool = UNSET,
        device_order: Literal["exact", "vendor"] = UNSET,
        ring_id: int | None = None,
    ) -> "Communicator":
        """A new ring of the same ranks, with this one's settings except those given. Collective."""
        given = {"backend": backend, "timeout": timeout, "fallback": fallback}
        choose = partial(self._inherited, **given, device_order=device_order)
        engine = self._stream.call(creation.split, self._engine, "dup", 0, 0, ring_id, choose)
        assert engine is not None
        return Communicator(engine)

    def to_mpi4py(self) -> Any:
        """A new mpi4py communicator of the same ranks, for the caller to free. Collective."""
        ranks = [member.rank for member in self._ring.members]
        create = partial(self._ring.family.communicator_of, ranks)
        return self._stream.call(self._engine.meet, Request("to_mpi4py"), create)

    def abort(self, code: int = 1) -> NoReturn:
        """End every rank of the job, with exit status `code`."""
        lifecycle.abort(code)

    def close(self) -> None:
        """Finish this rank's asynchronous calls and leave the ring. Rings made from it go on."""
        if self._users == 0 or self._stream.forked:
            return
        if self._users > 1:
            self._users -= 1
            return
        if not (is_put_off := self._service.put_off_close(self)):
            self._stream.check_closable()
        self._users = 0
        if by_id.get(self.ring_id) is self:
            del by_id[self.ring_id]
            release_id(self.ring_id)
        if not is_put_off:
            service.close([self._service] if self._service in service.open_services else [])
            self._stream.raise_unseen()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.close()
        except Exception as later:
            if error is None or isinstance(error, SystemExit | GeneratorExit):
                raise
            # It is most likely a result of `error`, which the program may be about to catch.
            error.add_note(f"Closing ring {self.ring_id} then raised {later!r}")

    def _concerns_devices(self, arrays: tuple[Any, ...]) -> bool:
        return any_on_device(arrays) if arrays else self._engine.uses_devices

    def _inherited(self, timeout: Any = UNSET, **given: Any) -> Settings:
        timeout = self.timeout if timeout is UNSET else timeout
        return self._ring.settings.given(timeout=timeout, **given).refreshed()


def _wrapped(engine: Engine | None) -> Communicator | None:
    return None if engine is None else Communicator(engine)
