"""A Communicator's collectives that only move arrays."""

from functools import partial
from typing import Any, overload

from ..collectives import (
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    BROADCAST,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
)
from ..dispatch.work import Work
from .base import Base
from .hints import A, Array, Counts, Index, No, Yes


class Moves(Base):
    # fmt: off
    @overload
    def broadcast(self, x: A | None = None, *, root: Index = 0, out: Any = None, like: Any = None,
        async_op: No = False) -> A: ...
    @overload
    def broadcast(self, x: A | None = None, *, root: Index = 0, out: Any = None, like: Any = None,
        async_op: Yes) -> Work[A]: ...
    @overload
    def broadcast(self, x: Array | None = None, *, root: Index = 0, out: Any = None,
        like: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def broadcast(
        self,
        x: Any = None,
        *,
        root: Index = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Give every rank the root's `x`.

        Args:
            x: The root's array or number. Other ranks need none.
            like: An array of the library and device that the result is to have.

        Returns:
            The root's values, with its dtype and shape.

        Raises:
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            BROADCAST, x, out, None, root, None, None, like
        )

    # fmt: off
    @overload
    def allgather(self, x: A | complex, *, axis: Index = 0, out: Any = None,
        async_op: No = False) -> A: ...
    @overload
    def allgather(self, x: A | complex, *, axis: Index = 0, out: Any = None,
        async_op: Yes) -> Work[A]: ...
    @overload
    def allgather(self, x: Array, *, axis: Index = 0, out: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def allgather(self, x: Any, *, axis: Index = 0, out: Any = None, async_op: bool = False) -> Any:
        """Give every rank all ranks' `x`.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            axis: The axis to concatenate along.

        Returns:
            The arrays, concatenated in rank order. Numbers give shape (size,).

        Raises:
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(ALLGATHER, x, out, None, None, axis)

    # fmt: off
    @overload
    def gather(self, x: A | complex, *, root: Index = 0, axis: Index = 0, out: Any = None,
        async_op: No = False) -> A | None: ...
    @overload
    def gather(self, x: A | complex, *, root: Index = 0, axis: Index = 0, out: Any = None,
        async_op: Yes) -> Work[A | None]: ...
    @overload
    def gather(self, x: Array, *, root: Index = 0, axis: Index = 0, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def gather(
        self, x: Any, *, root: Index = 0, axis: Index = 0, out: Any = None, async_op: bool = False
    ) -> Any:
        """Give the root all ranks' `x`.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            axis: The axis to concatenate along.

        Returns:
            What `allgather` gives on the root, and None elsewhere.

        Raises:
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(GATHER, x, out, None, root, axis)

    # fmt: off
    @overload
    def scatter(self, x: A | None = None, *, root: Index = 0, axis: Index = 0, out: Any = None,
        like: Any = None, async_op: No = False) -> A: ...
    @overload
    def scatter(self, x: A | None = None, *, root: Index = 0, axis: Index = 0, out: Any = None,
        like: Any = None, async_op: Yes) -> Work[A]: ...
    @overload
    def scatter(self, x: Array | None = None, *, root: Index = 0, axis: Index = 0, out: Any = None,
        like: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def scatter(
        self,
        x: Any = None,
        *,
        root: Index = 0,
        axis: Index = 0,
        out: Any = None,
        like: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Share the root's `x` out equally.

        Args:
            x: The root's array or number. Other ranks need none.
            axis: The axis to cut.
            like: An array of the library and device that the result is to have.

        Returns:
            On rank r, block r.

        Raises:
            ValueError: The number of ranks does not divide the axis.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            SCATTER, x, out, None, root, axis, None, like
        )

    # fmt: off
    @overload
    def alltoall(self, x: A, *, split_axis: Index = 0, concat_axis: Index = 0, out: Any = None,
        async_op: No = False) -> A: ...
    @overload
    def alltoall(self, x: A, *, split_axis: Index = 0, concat_axis: Index = 0, out: Any = None,
        async_op: Yes) -> Work[A]: ...
    @overload
    def alltoall(self, x: Array, *, split_axis: Index = 0, concat_axis: Index = 0, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def alltoall(
        self,
        x: Any,
        *,
        split_axis: Index = 0,
        concat_axis: Index = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Send each rank an equal block of `x`. With two axes, this is a transposition.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            split_axis: The axis to cut.
            concat_axis: The axis along which the blocks that come are concatenated.

        Returns:
            On rank r, block r of every rank's `x`, in rank order.

        Raises:
            ValueError: The number of ranks does not divide the axis.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            ALLTOALL, x, out, None, None, split_axis, concat_axis
        )

    # fmt: off
    @overload
    def allgatherv(self, x: A | complex, *, axis: Index = 0, out: Any = None,
        return_counts: No = False, async_op: No = False) -> A: ...
    @overload
    def allgatherv(self, x: A | complex, *, axis: Index = 0, out: Any = None,
        return_counts: No = False, async_op: Yes) -> Work[A]: ...
    @overload
    def allgatherv(self, x: Array, *, axis: Index = 0, out: Any = None, return_counts: bool = False,
        async_op: bool = False) -> Any: ...
    # fmt: on
    def allgatherv(
        self,
        x: Any,
        *,
        axis: Index = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """As `allgather`, for arrays of different lengths.

        Args:
            x: An array whose length along `axis` may differ between ranks.
            return_counts: Whether to return (result, the length that came from each rank).

        Returns:
            The arrays, concatenated in rank order.

        Raises:
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            ALLGATHERV, x, out, None, None, axis, None, None, None, bool(return_counts)
        )

    # fmt: off
    @overload
    def gatherv(self, x: A | complex, *, root: Index = 0, axis: Index = 0, out: Any = None,
        return_counts: No = False, async_op: No = False) -> A | None: ...
    @overload
    def gatherv(self, x: A | complex, *, root: Index = 0, axis: Index = 0, out: Any = None,
        return_counts: No = False, async_op: Yes) -> Work[A | None]: ...
    @overload
    def gatherv(self, x: Array, *, root: Index = 0, axis: Index = 0, out: Any = None,
        return_counts: bool = False, async_op: bool = False) -> Any: ...
    # fmt: on
    def gatherv(
        self,
        x: Any,
        *,
        root: Index = 0,
        axis: Index = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """As `gather`, for arrays of different lengths.

        Args:
            x: An array whose length along `axis` may differ between ranks.
            return_counts: Whether to return (result, the length that came from each rank).

        Returns:
            What `allgatherv` gives on the root, and None elsewhere.

        Raises:
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            GATHERV, x, out, None, root, axis, None, None, None, bool(return_counts)
        )

    # fmt: off
    @overload
    def scatterv(self, x: A | None = None, counts: Counts = None, *, root: Index = 0,
        axis: Index = 0, out: Any = None, like: Any = None, return_counts: No = False,
        async_op: No = False) -> A: ...
    @overload
    def scatterv(self, x: A | None = None, counts: Counts = None, *, root: Index = 0,
        axis: Index = 0, out: Any = None, like: Any = None, return_counts: No = False,
        async_op: Yes) -> Work[A]: ...
    @overload
    def scatterv(self, x: Array | None = None, counts: Counts = None, *, root: Index = 0,
        axis: Index = 0, out: Any = None, like: Any = None, return_counts: bool = False,
        async_op: bool = False) -> Any: ...
    # fmt: on
    def scatterv(
        self,
        x: Any = None,
        counts: Counts = None,
        *,
        root: Index = 0,
        axis: Index = 0,
        out: Any = None,
        like: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Share the root's `x` out by `counts`.

        Args:
            x: The root's array or number. Other ranks need none.
            counts: Each rank's length along `axis`; by default as `np.array_split` cuts. Only the
                root needs them.
            like: An array of the library and device that the result is to have.
            return_counts: Whether to return (result, the length that came from each rank).

        Returns:
            On rank r, block r.

        Raises:
            ValueError: The counts do not add up to the length of the axis.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            SCATTERV, x, out, None, root, axis, None, like, counts, bool(return_counts)
        )

    # fmt: off
    @overload
    def alltoallv(self, x: A, send_counts: Counts = None, *, split_axis: Index = 0,
        concat_axis: Index = 0, out: Any = None, return_counts: No = False,
        async_op: No = False) -> A: ...
    @overload
    def alltoallv(self, x: A, send_counts: Counts = None, *, split_axis: Index = 0,
        concat_axis: Index = 0, out: Any = None, return_counts: No = False,
        async_op: Yes) -> Work[A]: ...
    @overload
    def alltoallv(self, x: Array, send_counts: Counts = None, *, split_axis: Index = 0,
        concat_axis: Index = 0, out: Any = None, return_counts: bool = False,
        async_op: bool = False) -> Any: ...
    # fmt: on
    def alltoallv(
        self,
        x: Any,
        send_counts: Counts = None,
        *,
        split_axis: Index = 0,
        concat_axis: Index = 0,
        out: Any = None,
        return_counts: bool = False,
        async_op: bool = False,
    ) -> Any:
        """As `alltoall`, for blocks of different lengths.

        Args:
            x: An array whose length along `concat_axis` may differ between ranks.
            send_counts: The length along `split_axis` that goes to each rank; by default as
                `np.array_split` cuts. If the two axes differ, all ranks give the same.
            return_counts: Whether to return (result, the length that came from each rank).

        Returns:
            On rank r, block r of every rank's `x`, in rank order.

        Raises:
            ValueError: The counts do not add up to the length of the axis.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        counts, tells = send_counts, bool(return_counts)
        return (self._queue if async_op else self._run)(
            ALLTOALLV, x, out, None, None, split_axis, concat_axis, None, counts, tells
        )

    # fmt: off
    @overload
    def barrier(self, *, async_op: No = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Yes) -> Work[None]: ...
    @overload
    def barrier(self, *, async_op: bool) -> Any: ...
    # fmt: on
    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until all ranks have called it.

        Raises:
            MismatchError, PeerError: As for every collective; see `Communicator`.
            Exception: That of an asynchronous call, if no `wait()` has raised it.
        """
        if async_op and self._engine.uses_devices:
            run = partial(self._engine.run, BARRIER)
            return self._engine.devices.streams.submit(self._stream, run)
        return (self._queue if async_op else self._run)(BARRIER)
