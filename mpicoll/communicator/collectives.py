"""A Communicator's collectives, of arrays and of objects."""

from collections.abc import Sequence
from functools import partial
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
)
from ..dispatch.objects import ALLGATHER_OBJECT, GATHER_OBJECT
from .base import Base


class Collectives(Base):
    def allreduce(self, x: Any, op: str = "sum", *, out: Any = None, async_op: bool = False) -> Any:
        """Reduce `x` over all ranks, and give each the result."""
        return (self._queue if async_op else self._run)(ALLREDUCE, x, out, op)

    def allreduce_many(
        self, xs: Sequence[Any], op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """`allreduce` of each array of a list, fused into few transfers. Returns a list."""
        xs, out = (tuple(each) if isinstance(each, list) else each for each in (xs, out))
        return self._in_order(async_op, (xs, out), self._fusion.allreduce, xs, op, out)

    def reduce(
        self, x: Any, op: str = "sum", *, root: int = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over all ranks. The root gets the result, and the others None."""
        return (self._queue if async_op else self._run)(REDUCE, x, out, op, root)

    def reduce_scatter(
        self, x: Any, op: str = "sum", *, axis: int = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over all ranks, and give rank r the r-th equal block along `axis`."""
        return (self._queue if async_op else self._run)(REDUCE_SCATTER, x, out, op, None, axis)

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
        return (self._queue if async_op else self._run)(
            BROADCAST, x, out, None, root, None, None, like
        )

    def allgather(self, x: Any, *, axis: int = 0, out: Any = None, async_op: bool = False) -> Any:
        """Give every rank all ranks' `x`, concatenated along `axis` in rank order."""
        return (self._queue if async_op else self._run)(ALLGATHER, x, out, None, None, axis)

    def gather(
        self, x: Any, *, root: int = 0, axis: int = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """As `allgather`, but only the root gets the result, and the others None."""
        return (self._queue if async_op else self._run)(GATHER, x, out, None, root, axis)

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
        return (self._queue if async_op else self._run)(
            SCATTER, x, out, None, root, axis, None, like
        )

    def alltoall(
        self,
        x: Any,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Cut axis 0 into equal blocks. Block j of rank r's result is block r of rank j's `x`."""
        return (self._queue if async_op else self._run)(
            ALLTOALL, x, out, None, None, split_axis, concat_axis
        )

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait for all ranks, and raise any error of an asynchronous call that no wait() has."""
        if async_op and self._engine.uses_devices:
            run = partial(self._engine.run, BARRIER)
            return self._engine.devices.streams.submit(self._stream, run)
        return (self._queue if async_op else self._run)(BARRIER)

    def allgatherv(
        self,
        x: Any,
        *,
        axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """As `allgather` on axis 0, whose length may differ between ranks.

        Like the other uneven calls, with `return_counts` it gives (result, rows from each rank).
        """
        return (self._queue if async_op else self._run)(
            ALLGATHERV, x, out, None, None, axis, None, None, None, bool(return_counts)
        )

    def gatherv(
        self,
        x: Any,
        *,
        root: int = 0,
        axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """As `allgatherv`, but only the root gets the result, and the others None."""
        return (self._queue if async_op else self._run)(
            GATHERV, x, out, None, root, axis, None, None, None, bool(return_counts)
        )

    def scatterv(
        self,
        x: Any = None,
        counts: Any = None,
        *,
        root: int = 0,
        axis: int = 0,
        out: Any = None,
        like: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Give rank r the next `counts[r]` rows of the root's `x`; by default as array_split."""
        return (self._queue if async_op else self._run)(
            SCATTERV, x, out, None, root, axis, None, like, counts, bool(return_counts)
        )

    def alltoallv(
        self,
        x: Any,
        send_counts: Any = None,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Send rank r the next `send_counts[r]` rows. The result's rows are in rank order."""
        return (self._queue if async_op else self._run)(
            ALLTOALLV,
            x,
            out,
            None,
            None,
            split_axis,
            concat_axis,
            None,
            send_counts,
            bool(return_counts),
        )

    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """The root's `obj`, on every rank."""
        return self._objects.broadcast(obj, root)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Every rank's `obj`, in rank order."""
        return self._objects.gather(ALLGATHER_OBJECT, obj, None)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Every rank's `obj` on the root, and None elsewhere."""
        return self._objects.gather(GATHER_OBJECT, obj, root)

    def scatter_object(self, objs: Sequence[Any] | None = None, *, root: int = 0) -> Any:
        """Item r of the root's list, on rank r."""
        return self._objects.scatter(objs, root)
