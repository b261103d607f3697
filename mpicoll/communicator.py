"""The calls that users make on a ring."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from . import lifecycle
from .calls import creation, direct, many, objects, service
from .calls.engine import Engine
from .calls.explain import explain
from .calls.messages import MessageWork, Status
from .calls.requests import Options, Request, as_counts
from .calls.shared import empty
from .collectives import (
    ALLGATHER,
    ALLGATHERV,
    ALLREDUCE,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    BROADCAST,
    GATHER,
    GATHERV,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SCATTERV,
    Collective,
)
from .kernels.channel import MISS
from .kernels.registry import Choice
from .memory import Memory
from .rings.mailbox import ANY
from .settings import UNSET, Settings, check_timeout
from .streams import Work

T = TypeVar("T")

by_id: dict[int, "Communicator"] = {}
"""The open rings."""


class Communicator:
    """A ring of ranks, from `mpicoll.init`, `split`, `subgroup` or `dup`.

    Calls return their result, in `out` if that is given, and leave `x` alone unless it is `out`.
    With `async_op=True` they return a `Work` instead.
    """

    # Each call first offers itself to the fast path, inline: a helper would double its cost.

    def __init__(self, engine: Engine) -> None:
        self._service = service.Service(engine)
        self._engine = engine
        self._ring = engine.ring
        self._stream = self._service.stream
        self._messages = self._service.messages
        self._replay = engine.shortcuts.replay
        self._send = engine.shortcuts.send
        self._recv = engine.shortcuts.recv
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

    def allreduce(self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False) -> Any:
        """Reduce `x` over all ranks, and give each the result."""
        if async_op or (result := self._replay(ALLREDUCE, x, out, op, 0, 0)) is MISS:
            return self._run(async_op, ALLREDUCE, x, out, op, 0, 0)
        return result

    def allreduce_many(
        self, xs: Sequence[Any], op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """`allreduce` of each array of a list, fused into few transfers. Returns a list."""
        if async_op:
            xs, out = (list(each) if isinstance(each, list) else each for each in (xs, out))
        return self._in_order(async_op, many.allreduce_many, self._engine, xs, op, out)

    def reduce(
        self, x: Any, op: str = "sum", *, root: int = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over all ranks. The root gets the result, and the others None."""
        if async_op or (result := self._replay(REDUCE, x, out, op, root, 0)) is MISS:
            return self._run(async_op, REDUCE, x, out, op, root, 0)
        return result

    def reduce_scatter(
        self, x: Any, op: str = "sum", *, axis: int = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over all ranks, and give rank r the r-th equal block along `axis`."""
        if async_op or (result := self._replay(REDUCE_SCATTER, x, out, op, 0, axis)) is MISS:
            return self._run(async_op, REDUCE_SCATTER, x, out, op, 0, axis)
        return result

    def broadcast(
        self,
        x: Any = None,
        *,
        root: int = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Give every rank the root's `x`. Others may pass None, and `like` for its type."""
        if (
            async_op
            or like is not None
            or (result := self._replay(BROADCAST, x, out, None, root, 0)) is MISS
        ):
            return self._run(async_op, BROADCAST, x, out, None, root, 0, like)
        return result

    def allgather(self, x: Any, *, axis: int = 0, out: Any = None, async_op: bool = False) -> Any:
        """Give every rank all ranks' `x`, concatenated along `axis` in rank order."""
        if async_op or (result := self._replay(ALLGATHER, x, out, None, 0, axis)) is MISS:
            return self._run(async_op, ALLGATHER, x, out, None, 0, axis)
        return result

    def gather(
        self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """As `allgather`, but only the root gets the result, and the others None."""
        if async_op or (result := self._replay(GATHER, x, out, None, root, axis)) is MISS:
            return self._run(async_op, GATHER, x, out, None, root, axis)
        return result

    def scatter(
        self,
        x: Any = None,
        *,
        root: int = 0,
        axis: int = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Give rank r the r-th equal block, along `axis`, of the root's `x`."""
        if (
            async_op
            or like is not None
            or (result := self._replay(SCATTER, x, out, None, root, axis)) is MISS
        ):
            return self._run(async_op, SCATTER, x, out, None, root, axis, like)
        return result

    def alltoall(self, x: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """Cut axis 0 into equal blocks. Block j of rank r's result is block r of rank j's `x`."""
        if async_op or (result := self._replay(ALLTOALL, x, out, None, 0, 0)) is MISS:
            return self._run(async_op, ALLTOALL, x, out, None, 0, 0)
        return result

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait for all ranks, and raise any error of an asynchronous call that no wait() has."""
        if async_op:
            return self._stream.submit(self._engine.barrier)
        if self._replay(BARRIER, None, None, None, 0, 0) is MISS:
            self._stream.call(self._engine.barrier)
            self._stream.raise_unseen()
        return None

    def allgatherv(
        self, x: Any, *, out: Any = None, return_counts: bool = False, async_op: bool = False
    ) -> Any:
        """As `allgather` on axis 0, whose length may differ between ranks.

        Like the other uneven calls, with `return_counts` it gives (result, rows from each rank).
        """
        return self._run_uneven(async_op, ALLGATHERV, x, out, None, 0, None, return_counts)

    def gatherv(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """As `allgatherv`, but only the root gets the result, and the others None."""
        return self._run_uneven(async_op, GATHERV, x, out, None, root, None, return_counts)

    def scatterv(
        self,
        x: Any = None,
        counts: Any = None,
        *,
        root: int = 0,
        out: Any = None,
        like: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Give rank r the next `counts[r]` rows of the root's `x`; by default as array_split."""
        return self._run_uneven(async_op, SCATTERV, x, out, counts, root, like, return_counts)

    def alltoallv(
        self,
        x: Any,
        send_counts: Any,
        *,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Send rank r the next `send_counts[r]` rows. The result's rows are in rank order."""
        return self._run_uneven(async_op, ALLTOALLV, x, out, send_counts, 0, None, return_counts)

    def send(self, x: Any, dest: int | None, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send `x` with its shape and dtype. Returns once `x` may be changed."""
        if async_op or self._send(x, dest, tag) is MISS:
            return self._exchange(async_op, x, dest, None, tag, None, None)
        return None

    def recv(
        self,
        source: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """The oldest array from `source` with `tag`, either of which may be `mpicoll.ANY`."""
        if async_op or like is not None or (result := self._recv(out, source, tag)) is MISS:
            return self._exchange(async_op, None, None, source, tag, out, like)
        return result

    def sendrecv(
        self,
        x: Any,
        dest: int | None,
        source: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """`send` and `recv` at once. A peer of None skips that half."""
        if not async_op and like is None and self._send(x, dest, tag, out, source) is not MISS:
            return self.recv(source, tag=tag, out=out)
        return self._exchange(async_op, x, dest, source, tag, out, like)

    def probe(self, source: int = ANY, *, tag: int = ANY) -> Status:
        """Wait for a message, and give its `.source` and `.tag` without receiving it."""
        return self._messages.probe(source, tag)

    def send_object(self, obj: Any, dest: int | None, *, tag: int = 0) -> None:
        """`send` for anything that can be pickled."""
        self._messages.send_object(obj, dest, tag).complete()

    def recv_object(self, source: int | None, *, tag: int = 0) -> Any:
        """`recv` for what `send_object` sent."""
        return self._messages.recv_object(source, tag).complete()

    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """The root's `obj`, on every rank."""
        return self._stream.call(objects.broadcast, self._engine, obj, root)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Every rank's `obj`, in rank order."""
        return self._stream.call(objects.allgather, self._engine, obj)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Every rank's `obj` on the root, and None elsewhere."""
        return self._stream.call(objects.gather, self._engine, obj, root)

    def scatter_object(self, objs: Sequence[Any] | None = None, *, root: int = 0) -> Any:
        """Item r of the root's list, on rank r."""
        return self._stream.call(objects.scatter, self._engine, objs, root)

    def empty(self, shape: Any, dtype: Any = float) -> Any:
        """A new NumPy array that the host's other ranks can reach without a copy. Collective."""
        return self._stream.call(empty, self._engine, shape, dtype)

    def memory(self, library: str | None = None) -> Memory:
        """How arrays get to and from the backend that this ring was asked for."""
        return self._engine.backends.asked_for.memory

    def wait_compute(self, *arrays: Any) -> None:
        """Have the ring's stream wait for what the compute stream of `arrays` has been given."""
        self._ring.check()

    def wait_comm(self, *arrays: Any) -> None:
        """Have the compute stream of `arrays` wait for the ring's. On the host it is the caller."""
        self.synchronize()

    def enqueue(self, function: Callable[[], T], *arrays: Any) -> Work[T]:
        """Run `function` in order on the ring's stream. It may make blocking calls on the ring."""
        return self._stream.submit(function)

    def synchronize(self) -> None:
        """Wait for this rank's asynchronous calls, and raise any error that no wait() has."""
        self._service.synchronize()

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
        ring_id: int | None = None,
    ) -> "Communicator":
        """A new ring of the same ranks, with this one's settings except those given. Collective."""
        choose = partial(self._inherited, backend=backend, timeout=timeout, fallback=fallback)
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
        self._users -= 1
        if self._users == 0:
            if by_id.get(self.ring_id) is self:
                del by_id[self.ring_id]
            service.close([self._service] if self._service in service.open_services else [])
            self._stream.raise_unseen()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _inherited(self, **given: Any) -> Settings:
        return self._ring.settings.given(timeout=self.timeout).given(**given).refreshed()

    def _in_order(self, async_op: bool, function: Callable[..., Any], *arguments: Any) -> Any:
        if async_op:
            return self._stream.submit(partial(function, *arguments))
        return self._stream.call(function, *arguments)

    def _run(
        self,
        async_op: bool,
        collective: Collective,
        x: Any,
        out: Any,
        op: Any,
        root: Any,
        axis: Any,
        like: Any = None,
    ) -> Any:
        if not async_op and like is None:
            result = direct.replay_viewed(self._replay, collective, x, out, op, root, axis)
            if result is not MISS:
                return result
        arguments = (self._engine, collective, x, out, op, root, axis, like)
        return self._in_order(async_op, direct.run, *arguments)

    def _run_uneven(
        self,
        async_op: bool,
        collective: Collective,
        x: Any,
        out: Any,
        counts: Any,
        root: Any,
        like: Any,
        return_counts: bool,
    ) -> Any:
        if counts is not None:
            counts = as_counts(counts)
        if not (async_op or return_counts) and like is None:
            try:
                known = self._engine.counts_seen.get(counts, counts)
            except TypeError:
                known = counts
            if (result := self._replay(collective, x, out, known, root, 0)) is not MISS:
                return result
        arguments = (collective, x, out, Options(root=root, counts=counts), like, return_counts)
        return self._in_order(async_op, self._engine.collective, *arguments)

    def _exchange(self, async_op: bool, *arguments: Any) -> Any:
        exchange = self._messages.exchange(*arguments)
        return MessageWork(exchange) if async_op else exchange.complete()


def _wrapped(engine: Engine | None) -> Communicator | None:
    return None if engine is None else Communicator(engine)
