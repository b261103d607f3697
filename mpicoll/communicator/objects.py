"""A Communicator's collectives of Python objects, which travel as pickles."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..dispatch.functions import reduce_objects
from ..dispatch.objects import ALLGATHER_OBJECT, GATHER_OBJECT
from .base import Base
from .hints import Index

T = TypeVar("T")


class ObjectCollectives(Base):
    def broadcast_object(self, obj: Any = None, *, root: Index = 0) -> Any:
        """Return the root's `obj` on every rank. Raises TypeError if it cannot be pickled."""
        return self._objects.broadcast(obj, root)

    def allgather_object(self, obj: T) -> list[T]:
        """Return every rank's `obj`, in rank order. Raises TypeError if it cannot be pickled."""
        gathered: list[T] = self._objects.gather(ALLGATHER_OBJECT, obj, None)
        return gathered

    def gather_object(self, obj: T, *, root: Index = 0) -> list[T] | None:
        """As `allgather_object` on the root. Returns None elsewhere."""
        gathered: list[T] | None = self._objects.gather(GATHER_OBJECT, obj, root)
        return gathered

    def scatter_object(self, objs: Sequence[Any] | None = None, *, root: Index = 0) -> Any:
        """Return item r of the root's `objs` on rank r.

        Raises:
            ValueError: The root does not have one item for each rank.
            TypeError: An item cannot be pickled.
        """
        return self._objects.scatter(objs, root)

    def alltoall_object(self, objs: Sequence[T]) -> list[T]:
        """Return item r of every rank's `objs` on rank r. Raises as `scatter_object` does."""
        received: list[T] = self._objects.alltoall(objs)
        return received

    def allreduce_object(self, obj: T, op: Callable[[T, T], T] = operator.add) -> T:
        """Reduce all ranks' `obj` in the pairwise order.

        Args:
            obj: Anything that can be pickled. `op` only sees copies of it.
            op: A function of two objects, the lower ranks' first, or a reduction's name.

        Returns:
            The result, which is computed once and given to every rank.

        Raises:
            PeerError: `op` raised on another rank, where its own error is raised.
        """
        result: T = self._stream.call(reduce_objects, self._engine, obj, op)
        return result
