"""A Communicator's reductions."""

from typing import Any, overload

from ..collectives import (
    ALLREDUCE,
    EXSCAN,
    REDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTERV,
    SCAN,
)
from ..dispatch import exact, fusion
from ..dispatch.arguments import as_index
from ..dispatch.locations import locate, locate_plain
from ..dispatch.work import Work
from ..reductions import Reduction
from ..transport.cores import MISS
from .base import Base
from .hints import A, Array, Arrays, Counts, Index, No, Yes


class Reductions(Base):
    # fmt: off
    @overload
    def allreduce(self, x: A, op: Reduction = "sum", *, out: Any = None,
        async_op: No = False) -> A: ...
    @overload
    def allreduce(self, x: A, op: Reduction = "sum", *, out: Any = None,
        async_op: Yes) -> Work[A]: ...
    @overload
    def allreduce(self, x: Array, op: Reduction = "sum", *, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def allreduce(
        self, x: Any, op: Reduction = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over all ranks, with the same bits on each.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.

        Returns:
            The reduction, of the type and dtype of `x`.

        Raises:
            TypeError: `op` is not defined for the dtype.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(ALLREDUCE, x, out, op)

    # fmt: off
    @overload
    def allreduce_many(self, xs: Arrays, op: Reduction = "sum", *, out: Any = None,
        async_op: No = False) -> Any: ...
    @overload
    def allreduce_many(self, xs: Arrays, op: Reduction = "sum", *, out: Any = None,
        async_op: Yes) -> Work[Any]: ...
    @overload
    def allreduce_many(self, xs: Arrays, op: Reduction = "sum", *, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def allreduce_many(
        self, xs: Arrays, op: Reduction = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """`allreduce` of each of several arrays, fused into few transfers.

        Args:
            xs: A dict or any iterable of arrays, which may differ in dtype and shape.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.
            out: An array for each, in the same kind of container.

        Returns:
            A list of the reductions, or a dict if `xs` is one.

        Raises:
            TypeError: `op` is not defined for the dtype.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        xs, out, keys = fusion.unpacked(xs, out)
        if not async_op and keys is None:
            results = self._stream.call_if_free(self._fusion.run_known, self._run, xs, op, out)
            if results is not None:
                return results
        return self._in_order(async_op, (xs, out), self._fusion.allreduce, xs, op, out, keys)

    # fmt: off
    @overload
    def reduce(self, x: A, op: Reduction = "sum", *, root: Index = 0, out: Any = None,
        async_op: No = False) -> A | None: ...
    @overload
    def reduce(self, x: A, op: Reduction = "sum", *, root: Index = 0, out: Any = None,
        async_op: Yes) -> Work[A | None]: ...
    @overload
    def reduce(self, x: Array, op: Reduction = "sum", *, root: Index = 0, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def reduce(
        self,
        x: Any,
        op: Reduction = "sum",
        *,
        root: Index = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, for one of them.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.
            root: The rank that gets the result.

        Returns:
            The reduction on the root, and None elsewhere.

        Raises:
            TypeError: `op` is not defined for the dtype.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(REDUCE, x, out, op, root)

    # fmt: off
    @overload
    def reduce_scatter(self, x: A, op: Reduction = "sum", *, axis: Index = 0, out: Any = None,
        async_op: No = False) -> A: ...
    @overload
    def reduce_scatter(self, x: A, op: Reduction = "sum", *, axis: Index = 0, out: Any = None,
        async_op: Yes) -> Work[A]: ...
    @overload
    def reduce_scatter(self, x: Array, op: Reduction = "sum", *, axis: Index = 0, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def reduce_scatter(
        self,
        x: Any,
        op: Reduction = "sum",
        *,
        axis: Index = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, and share the result out equally.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.
            axis: The axis to cut.

        Returns:
            On rank r, block r of the reduction.

        Raises:
            ValueError: The number of ranks does not divide the axis.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(REDUCE_SCATTER, x, out, op, None, axis)

    # fmt: off
    @overload
    def reduce_scatterv(self, x: A, counts: Counts = None, op: Reduction = "sum", *,
        axis: Index = 0, out: Any = None, async_op: No = False) -> A: ...
    @overload
    def reduce_scatterv(self, x: A, counts: Counts = None, op: Reduction = "sum", *,
        axis: Index = 0, out: Any = None, async_op: Yes) -> Work[A]: ...
    @overload
    def reduce_scatterv(self, x: Array, counts: Counts = None, op: Reduction = "sum", *,
        axis: Index = 0, out: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def reduce_scatterv(
        self,
        x: Any,
        counts: Counts = None,
        op: Reduction = "sum",
        *,
        axis: Index = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce `x` over all ranks, and share the result out by `counts`.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            counts: Each rank's length along `axis`, the same list on all; by default as
                `np.array_split` cuts.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.

        Returns:
            On rank r, block r of the reduction.

        Raises:
            ValueError: The counts do not add up to the length of the axis.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(
            REDUCE_SCATTERV, x, out, op, None, axis, None, None, counts
        )

    # fmt: off
    @overload
    def scan(self, x: A, op: Reduction = "sum", *, out: Any = None, async_op: No = False) -> A: ...
    @overload
    def scan(self, x: A, op: Reduction = "sum", *, out: Any = None, async_op: Yes) -> Work[A]: ...
    @overload
    def scan(self, x: Array, op: Reduction = "sum", *, out: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def scan(
        self, x: Any, op: Reduction = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over this rank and all before it.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.

        Returns:
            On rank r, what `allreduce` over ranks 0 to r would give.

        Raises:
            TypeError: `op` is not defined for the dtype.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(SCAN, x, out, op)

    # fmt: off
    @overload
    def exscan(self, x: A, op: Reduction = "sum", *, out: Any = None,
        async_op: No = False) -> A: ...
    @overload
    def exscan(self, x: A, op: Reduction = "sum", *, out: Any = None, async_op: Yes) -> Work[A]: ...
    @overload
    def exscan(self, x: Array, op: Reduction = "sum", *, out: Any = None,
        async_op: bool) -> Any: ...
    # fmt: on
    def exscan(
        self, x: Any, op: Reduction = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """Reduce `x` over the ranks before this one.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            op: A reduction's name, one of mpi4py's operators, or a function of two arrays.

        Returns:
            On rank r, what `allreduce` over ranks 0 to r - 1 would give. Rank 0 gets the identity
            of `op`, or None if it has none.

        Raises:
            TypeError: `op` is not defined for the dtype.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return (self._queue if async_op else self._run)(EXSCAN, x, out, op)

    # fmt: off
    @overload
    def minloc(self, x: A, index: Any = None, *, out: Any = None,
        async_op: No = False) -> tuple[A, Any]: ...
    @overload
    def minloc(self, x: A, index: Any = None, *, out: Any = None,
        async_op: Yes) -> Work[tuple[A, Any]]: ...
    @overload
    def minloc(self, x: Array, index: Any = None, *, out: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def minloc(self, x: Any, index: Any = None, *, out: Any = None, async_op: bool = False) -> Any:
        """The least of each element over all ranks, and where it is.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            index: An integer, or one for each element; by default the rank.
            out: A pair of arrays, for the values and the int64 indices.

        Returns:
            (values, indices). A NaN wins, as in `np.argmin`, and ties take the lowest index.

        Raises:
            TypeError: `x` is complex, or `index` is not an integer.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return self._locate("min", x, index, out, async_op)

    # fmt: off
    @overload
    def maxloc(self, x: A, index: Any = None, *, out: Any = None,
        async_op: No = False) -> tuple[A, Any]: ...
    @overload
    def maxloc(self, x: A, index: Any = None, *, out: Any = None,
        async_op: Yes) -> Work[tuple[A, Any]]: ...
    @overload
    def maxloc(self, x: Array, index: Any = None, *, out: Any = None, async_op: bool) -> Any: ...
    # fmt: on
    def maxloc(self, x: Any, index: Any = None, *, out: Any = None, async_op: bool = False) -> Any:
        """The greatest of each element over all ranks, and where it is.

        Args:
            x: An array or number, of the same dtype and shape on all ranks.
            index: An integer, or one for each element; by default the rank.
            out: A pair of arrays, for the values and the int64 indices.

        Returns:
            (values, indices). A NaN wins, as in `np.argmax`, and ties take the lowest index.

        Raises:
            TypeError: `x` is complex, or `index` is not an integer.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return self._locate("max", x, index, out, async_op)

    # fmt: off
    @overload
    def exact_sum(self, x: Array, axis: Index | None = None, *, out: Any = None,
        async_op: Yes) -> Work[Any]: ...
    @overload
    def exact_sum(self, x: Array, axis: Index | None = None, *, out: Any = None,
        async_op: bool = False) -> Any: ...
    # fmt: on
    def exact_sum(
        self, x: Any, axis: Any = None, *, out: Any = None, async_op: bool = False
    ) -> Any:
        """The sum of all elements on all ranks, rounded once.

        Its bits do not depend on the number of ranks, nor on which of them has which element.

        Args:
            x: Floats or complex numbers, of one dtype on all ranks. Their number may differ.
            axis: If given, the one axis to sum along, and in which the ranks may differ.

        Returns:
            A scalar of the dtype of `x`, or with `axis` an array that lacks that axis.

        Raises:
            TypeError: `x` has another dtype.
            MismatchError, PeerError: As for every collective; see `Communicator`.
        """
        return self._sum_exactly((x,), as_index(axis), out, async_op)

    # fmt: off
    @overload
    def exact_dot(self, x: Array, y: Array, *, out: Any = None, async_op: Yes) -> Work[Any]: ...
    @overload
    def exact_dot(self, x: Array, y: Array, *, out: Any = None, async_op: bool = False) -> Any: ...
    # fmt: on
    def exact_dot(self, x: Any, y: Any, *, out: Any = None, async_op: bool = False) -> Any:
        """`exact_sum(x * y)`, without the temporary.

        Raises:
            ValueError: `y` does not have the dtype and shape of `x`.
        """
        return self._sum_exactly((x, y), None, out, async_op)

    def _locate(self, reduction: str, x: Any, index: Any, out: Any, async_op: bool) -> Any:
        engine = self._engine
        if not async_op:
            call = self._stream.call_if_free
            found = call(locate_plain, engine, self._run, reduction, x, index, out)
            if found is not None and found is not MISS:
                return found
        return self._in_order(async_op, (x, out), locate, engine, reduction, x, index, out)

    def _sum_exactly(self, factors: Any, axis: Any, out: Any, async_op: bool) -> Any:
        kernels = self._engine.channel.summation
        if not async_op and axis is out is None and self._stream.is_idle:
            total = exact.sum_plainly(kernels, self._run, factors)
            if total is not None:
                return total
        arguments = self._engine, kernels, factors, axis, out
        return self._in_order(async_op, (factors, out), exact.exact_sum, *arguments)
