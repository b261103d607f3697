"""The differentiable collectives' signatures, which are the same in every framework."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .. import collectives as declared
from ..communicator import Communicator
from ..world import get_comm

Tensor = TypeVar("Tensor")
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
    def alltoall(self, x: Tensor, *, comm: Any = None) -> Tensor:
        """On rank r, block r of axis 0 of each rank's `x`."""
        return self._call(declared.ALLTOALL, x, comm)

    @documented
    def allgatherv(
        self, x: Tensor, *, recv_counts: Sequence[int] | None = None, comm: Any = None
    ) -> Tensor:
        """As `allgather` on axis 0, whose length may differ between ranks."""
        return self._call(declared.ALLGATHERV, x, comm, received=recv_counts)

    @documented
    def gatherv(
        self,
        x: Tensor,
        *,
        root: int = 0,
        recv_counts: Sequence[int] | None = None,
        comm: Any = None,
    ) -> Tensor:
        """As `allgatherv` on the root. The others get a placeholder to differentiate from."""
        return self._call(declared.GATHERV, x, comm, received=recv_counts, root=root)

    @documented
    def scatterv(
        self,
        x: Tensor | None = None,
        counts: Sequence[int] | None = None,
        *,
        root: int = 0,
        comm: Any = None,
    ) -> Tensor:
        """On rank r, the next `counts[r]` rows of the root's `x`; by default as array_split."""
        return self._call(declared.SCATTERV, x, comm, sent=counts, root=root)

    @documented
    def alltoallv(
        self,
        x: Tensor,
        send_counts: Sequence[int],
        *,
        recv_counts: Sequence[int] | None = None,
        comm: Any = None,
    ) -> Tensor:
        """Send rank r the next `send_counts[r]` rows. The result's rows are in rank order."""
        return self._call(declared.ALLTOALLV, x, comm, sent=send_counts, received=recv_counts)
