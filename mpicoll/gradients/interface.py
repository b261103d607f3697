"""The differentiable collectives' signatures, which are the same in every framework."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .. import collectives as declared
from ..communicator import Communicator
from ..world import get_comm

Tensor = TypeVar("Tensor")
Lengths = Sequence[int] | None
_ARGUMENTS = """

        `comm` is the ring, by default ring 0, and the other arguments are those of its method of
        this name. The gradient is that of the sum of all ranks' losses. Only "sum" and "avg" have
        one: to differentiate another `op` is a ValueError. A bad argument is a TypeError or
        ValueError here and a PeerError on the other ranks, and calls that differ between ranks
        are a MismatchError.
        """
Method = TypeVar("Method", bound=Callable[..., Any])


def documented(method: Method) -> Method:
    """Add what holds for every call to the docstring of one."""
    method.__doc__ = f"{method.__doc__}{_ARGUMENTS}"
    return method


def as_communicator(comm: Any) -> Communicator:
    """The ring that `comm=` stands for."""
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, got {comm!r}")
    return get_comm() if comm is None else comm


class DifferentiableCollectives(Generic[Tensor]):
    """Each method hands its arguments to a framework's `call(collective, x, comm, **options)`."""

    def __init__(self, call: Callable[..., Tensor]) -> None:
        self._call = call

    @documented
    def allreduce(self, x: Tensor, op: Any = "sum", *, comm: Any = None) -> Tensor:
        """All ranks' `x`, reduced by `op`."""
        return self._call(declared.ALLREDUCE, x, comm, op=op)

    @documented
    def reduce(self, x: Tensor, op: Any = "sum", *, root: int = 0, comm: Any = None) -> Tensor:
        """As `allreduce` on the root. The others get a placeholder to differentiate from."""
        return self._call(declared.REDUCE, x, comm, op=op, root=root)

    @documented
    def reduce_scatter(
        self, x: Tensor, op: Any = "sum", *, axis: int = 0, comm: Any = None
    ) -> Tensor:
        """On rank r, block r along `axis` of all ranks' `x`, reduced by `op`."""
        return self._call(declared.REDUCE_SCATTER, x, comm, op=op, axis=axis)

    @documented
    def broadcast(self, x: Tensor | None = None, *, root: int = 0, comm: Any = None) -> Tensor:
        """The root's `x`. That of the others is not read, and has a gradient of zero."""
        return self._call(declared.BROADCAST, x, comm, root=root)

    @documented
    def allgather(self, x: Tensor, *, axis: int = 0, comm: Any = None) -> Tensor:
        """All ranks' `x`, concatenated along `axis`."""
        return self._call(declared.ALLGATHER, x, comm, axis=axis)

    @documented
    def gather(self, x: Tensor, *, root: int = 0, axis: int = 0, comm: Any = None) -> Tensor:
        """As `allgather` on the root. The others get a placeholder to differentiate from."""
        return self._call(declared.GATHER, x, comm, root=root, axis=axis)

    @documented
    def scatter(
        self, x: Tensor | None = None, *, root: int = 0, axis: int = 0, comm: Any = None
    ) -> Tensor:
        """On rank r, block r along `axis` of the root's `x`."""
        return self._call(declared.SCATTER, x, comm, root=root, axis=axis)

    @documented
    def alltoall(
        self, x: Tensor, *, split_axis: int = 0, concat_axis: int = 0, comm: Any = None
    ) -> Tensor:
        """On rank r, block r along `split_axis` of each rank's `x`, joined on `concat_axis`."""
        axes = {"split_axis": split_axis, "concat_axis": concat_axis}
        return self._call(declared.ALLTOALL, x, comm, **axes)

    @documented
    def scan(self, x: Tensor, op: Any = "sum", *, comm: Any = None) -> Tensor:
        """On rank r, the `x` of ranks 0 to r, reduced by `op`."""
        return self._call(declared.SCAN, x, comm, op=op)

    @documented
    def exscan(self, x: Tensor, op: Any = "sum", *, comm: Any = None) -> Tensor:
        """As `scan`, without the rank's own `x`. Rank 0 gets the identity, or a placeholder."""
        return self._call(declared.EXSCAN, x, comm, op=op)

    @documented
    def reduce_scatterv(
        self, x: Tensor, counts: Lengths = None, op: Any = "sum", *, axis: int = 0, comm: Any = None
    ) -> Tensor:
        """As `reduce_scatter`, in blocks of `counts`; by default as array_split."""
        return self._call(declared.REDUCE_SCATTERV, x, comm, sent=counts, op=op, axis=axis)

    @documented
    def allgatherv(
        self, x: Tensor, *, axis: int = 0, recv_counts: Lengths = None, comm: Any = None
    ) -> Tensor:
        """As `allgather`, where rank r's length along `axis` is its own, or `recv_counts[r]`."""
        return self._call(declared.ALLGATHERV, x, comm, received=recv_counts, axis=axis)

    @documented
    def gatherv(
        self,
        x: Tensor,
        *,
        root: int = 0,
        axis: int = 0,
        recv_counts: Lengths = None,
        comm: Any = None,
    ) -> Tensor:
        """As `allgatherv` on the root. The others get a placeholder to differentiate from."""
        return self._call(declared.GATHERV, x, comm, received=recv_counts, root=root, axis=axis)

    @documented
    def scatterv(
        self,
        x: Tensor | None = None,
        counts: Lengths = None,
        *,
        root: int = 0,
        axis: int = 0,
        comm: Any = None,
    ) -> Tensor:
        """As `scatter`, with a block of `counts[r]` for rank r; by default as array_split."""
        return self._call(declared.SCATTERV, x, comm, sent=counts, root=root, axis=axis)

    @documented
    def alltoallv(
        self,
        x: Tensor,
        send_counts: Lengths = None,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        recv_counts: Lengths = None,
        comm: Any = None,
    ) -> Tensor:
        """As `alltoall`, with a block of `send_counts[r]` for rank r; by default as array_split."""
        counts = {"sent": send_counts, "received": recv_counts}
        axes = {"split_axis": split_axis, "concat_axis": concat_axis}
        return self._call(declared.ALLTOALLV, x, comm, **counts, **axes)
