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
from .messages import PointToPoint
from .moves import Moves
from .objects import ObjectCollectives
from .reductions import Reductions

T = TypeVar("T")

by_id: dict[int, "Communicator"] = {}
"""The open rings."""


class Communicator(Reductions, Moves, ObjectCollectives, PointToPoint):
    """A ring of ranks, from `mpicoll.init`, `split`, `subgroup` or `dup`.

    Calls return their result, in `out` if that is given, and leave `x` alone unless it is `out`.
    With `async_op=True` they return a `Work` instead.

    All ranks make the same collectives in the same order. Each collective raises:
        TypeError, ValueError: This rank's argument is bad. The others get PeerError.
        MismatchError: The ranks' calls do not fit together. Nothing is written.
        PeerError: Another rank passed a bad argument, left, died or gave up.
        CollectiveTimeoutError: No progress for `timeout` seconds.
    """

    def __init__(self, opened: Any) -> None:
        """Programs get their rings from `mpicoll.init`."""
        super().__init__(engine := opened)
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
        """A new NumPy array that the host's other ranks can reach without a copy. Collective.

        Args:
            shape: A length or a sequence of lengths, the same on all ranks.
            dtype: Its dtype, the same on all ranks.

        Returns:
            An uninitialised array. It is an ordinary one if it is under 64 KiB, or if the
            backend has no shared memory for it.

        Raises:
            TypeError, ValueError: A bad shape or dtype. The other ranks get PeerError.
            MismatchError: The ranks differ in shape or dtype.
        """
        return self._stream.call(empty, self._engine, shape, dtype)

    def memory(self, library: str | None = None) -> Memory:
        """How arrays get to and from the backend that this ring was asked for. Local.

        Args:
            library: For a device, whose arrays to make: "cupy", "torch" or "paddle".

        Returns:
            The backend's `mpicoll.backend.Memory`.
        """
        return self._engine.backends.asked_for.memory_in(library)

    def wait_compute(self, *arrays: Any) -> None:
        """Have the ring's stream wait for what the compute stream of `arrays` has been given.

        Args:
            arrays: Device arrays. With none, it waits for the current stream of each library
                that the ring has seen. Host arrays need no waiting.

        Raises:
            MpicollError: The ring is closed or broken.
        """
        self._ring.check()
        if self._concerns_devices(arrays):
            self._engine.devices.streams.wait_compute(arrays)

    def wait_comm(self, *arrays: Any) -> None:
        """Have the compute stream of `arrays` wait for the ring's. On the host it is the caller.

        Args:
            arrays: As for `wait_compute`.

        Raises:
            Exception: The oldest error of an asynchronous call that no `wait` has raised.
        """
        self._service.synchronize()
        if self._concerns_devices(arrays):
            self._engine.devices.streams.wait_comm(arrays)

    def enqueue(self, function: Callable[[], T], *arrays: Any) -> Work[T]:
        """Run `function` in order on the ring's stream.

        Args:
            function: Takes no arguments, and may make blocking calls on the ring.
            arrays: If they are on a device, those calls follow what their compute stream has
                been given.

        Returns:
            A `Work`, whose `wait` gives the function's result or raises its error.

        Raises:
            MpicollError: The ring is closed or broken.
        """
        work: Work[T] = self._submit(function, arrays, nests=True)
        return work

    def synchronize(self) -> None:
        """Wait for this rank's asynchronous and queued calls. Local.

        Raises:
            Exception: The oldest of their errors that no `wait` has raised.
        """
        self._service.synchronize()
        if self._engine.uses_devices:
            self._engine.devices.timeline.synchronize()

    def reject(self, name: str, error: Exception) -> NoReturn:
        """For wrappers: take this rank's place in a collective whose arguments were bad.

        Args:
            name: The collective that the other ranks are calling. They get PeerError.
            error: What to raise here. The ring goes on working.
        """
        self._stream.call(self._engine.reject, name, error)
        raise AssertionError

    def explain(self, name: str, x: Any = None, *, op: str = "sum", **ignored: Any) -> Choice:
        """Say how a call would run, without running it. Local.

        Args:
            name: The call, such as "allreduce".
            x: An array like the one that it would be given.
            op: Its reduction, if it has one.
            ignored: The call's other options, which make no difference.

        Returns:
            A record with `.backend`, `.path` and `.reason`, which prints as a sentence.

        Raises:
            ValueError: An unknown call or reduction.
            UnavailableError: The backend cannot run it, and `fallback` is False.
        """
        return explain(self._engine, name, x, op)

    def split(
        self, color: int | None, key: int = 0, *, ring_id: int | None = None
    ) -> "Communicator | None":
        """Divide the ranks into new rings. Collective.

        Args:
            color: Ranks with the same integer share a ring. None or MPI.UNDEFINED joins none.
            key: Orders the ranks of a new ring. Ties keep this ring's order.
            ring_id: A positive id that no member has in use. By default one is chosen.

        Returns:
            This rank's new ring, with this one's settings, or None if it joins none.

        Raises:
            TypeError, ValueError: A bad argument, or an id in use. The others get PeerError.
            MismatchError: The members of a new ring ask for different ids.
        """
        arguments = (self._engine, "split", color, key, ring_id, self._inherited)
        return _wrapped(self._stream.call(creation.split, *arguments))

    def subgroup(
        self, ranks: Iterable[int], *, ring_id: int | None = None
    ) -> "Communicator | None":
        """Make a ring of some ranks. Only they take part.

        Args:
            ranks: The members, in their new order, the same on each.
            ring_id: As for `split`.

        Returns:
            The new ring, with this one's settings, or at once None on a rank that is no member.

        Raises:
            TypeError, ValueError: A rank that does not exist or is named twice, or a bad id.
            MismatchError: The members differ in `ranks` or `ring_id`.
        """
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
        """Make a new ring of the same ranks. Collective.

        Args:
            backend, timeout, fallback, device_order: As for `mpicoll.init`. By default this
                ring's.
            ring_id: As for `split`.

        Returns:
            The new ring, whose calls and messages never meet this one's.

        Raises:
            TypeError, ValueError: A bad argument, or an id in use. The others get PeerError.
            MismatchError: The ranks differ in any argument but `timeout`.
            UnavailableError: The backend cannot start.
        """
        given = {"backend": backend, "timeout": timeout, "fallback": fallback}
        choose = partial(self._inherited, **given, device_order=device_order)
        engine = self._stream.call(creation.split, self._engine, "dup", 0, 0, ring_id, choose)
        assert engine is not None
        return Communicator(engine)

    def to_mpi4py(self) -> Any:
        """Make an mpi4py communicator of the same ranks, in the same order. Collective.

        Returns:
            A new `MPI.Intracomm`, for the caller to free.

        Raises:
            MismatchError: Another rank made a different call.
        """
        ranks = [member.rank for member in self._ring.members]
        create = partial(self._ring.family.communicator_of, ranks)
        return self._stream.call(self._engine.meet, Request("to_mpi4py"), create)

    def abort(self, code: int = 1) -> NoReturn:
        """End every rank of the job. It does not return.

        Args:
            code: The job's exit status.
        """
        lifecycle.abort(code)

    def close(self) -> None:
        """Finish this rank's asynchronous calls and leave the ring. Local, and may be repeated.

        Rings made from this one go on. A finalizer, signal handler or callback that interrupts
        mpicoll's own code does not wait: the ring takes no new calls, and is closed in the
        background once those under way have ended.

        Raises:
            MpicollError: Another thread is in a collective of this ring, which breaks it.
            Exception: The oldest error of an asynchronous call that no `wait` has raised.
        """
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
