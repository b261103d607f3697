"""A Communicator's collectives, of arrays and of objects."""

from collections.abc import Sequence
from typing import Any

from ..collectives import (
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
from ..dispatch import direct
from ..dispatch.requests import Options, as_counts
from ..kernels.channel import MISS
from .base import Base


class Collectives(Base):
    # Each call first offers itself to the fast path, inline: a helper would double its cost.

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
        return self._in_order(async_op, (xs, out), self._many.allreduce, xs, op, out)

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
            if self._engine.uses_devices:
                return self._engine.devices.streams.submit(self._stream, self._engine.barrier)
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

    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """The root's `obj`, on every rank."""
        return self._objects.broadcast(obj, root)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Every rank's `obj`, in rank order."""
        return self._objects.allgather(obj)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Every rank's `obj` on the root, and None elsewhere."""
        return self._objects.gather(obj, root)

    def scatter_object(self, objs: Sequence[Any] | None = None, *, root: int = 0) -> Any:
        """Item r of the root's list, on rank r."""
        return self._objects.scatter(objs, root)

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
        if not async_op:
            result = direct.replay_viewed(self._replay, collective, x, out, op, root, axis, like)
            if result is not MISS:
                return result
        arguments = (self._engine, collective, x, out, op, root, axis, like)
        return self._in_order(async_op, (x, out, like), direct.run, *arguments)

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
        tally = [0] * self._ring.size if return_counts else 0
        offered = not async_op and like is None
        result = self._replay(collective, x, out, counts, root, tally) if offered else MISS
        if result is MISS:
            counts = None if counts is None else as_counts(counts)
            if not async_op:
                known = self._engine.repertoire.known_counts(counts)
                result = direct.replay(self._replay, collective, x, out, known, root, tally, like)
        if result is MISS:
            arguments = (self._engine, collective, x, out, Options(root=root, counts=counts), tally)
            run = _with_tally if return_counts else direct.run_uneven
            return self._in_order(async_op, (x, out, like), run, *arguments, like)
        return (result, tally) if return_counts else result


def _with_tally(*arguments: Any) -> tuple[Any, list[int]]:
    return direct.run_uneven(*arguments), arguments[-2]
