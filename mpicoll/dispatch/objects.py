"""Collectives of Python objects: pickles, moved as arrays of bytes."""

import pickle
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from ..collectives import ALLGATHERV, ALLTOALLV, BROADCAST, GATHERV, SCATTERV, Collective

_PROTOCOL = pickle.HIGHEST_PROTOCOL
_BYTE = np.dtype(np.uint8)
_NO_BYTES = np.empty(0, _BYTE)

BROADCAST_OBJECT = BROADCAST.step_of("broadcast_object", private=True, uneven=True, joins=True)
ALLGATHER_OBJECT = ALLGATHERV.step_of("allgather_object", private=True)
GATHER_OBJECT = GATHERV.step_of("gather_object", private=True)
SCATTER_OBJECT = SCATTERV.step_of("scatter_object", private=True)
ALLTOALL_OBJECT = ALLTOALLV.step_of("alltoall_object", private=True)


class Objects:
    def __init__(
        self,
        rank: int,
        size: int,
        run: Callable[..., Any],
        reject: Callable[[str, Exception], NoReturn],
    ) -> None:
        self._rank, self._size, self._run, self._reject = rank, size, run, reject

    def broadcast(self, value: Any, root: Any) -> Any:
        if root != self._rank:
            return pickle.loads(self._run(BROADCAST_OBJECT, _NO_BYTES, None, None, root, 0))
        try:
            data = np.frombuffer(pickle.dumps(value, _PROTOCOL), _BYTE)
        except Exception as error:
            self._refuse(BROADCAST_OBJECT, error)
        self._run(BROADCAST_OBJECT, data, None, None, root, 0)
        return value

    def gather(self, collective: Collective, value: Any, root: Any) -> Any:
        try:
            data = np.frombuffer(pickle.dumps(value, _PROTOCOL), _BYTE)
        except Exception as error:
            self._refuse(collective, error)
        return load_each(*self._run(collective, data, None, None, root, 0, None, None, None, True))

    def scatter(self, values: Any, root: Any) -> Any:
        data, counts = (
            self._dump_each(SCATTER_OBJECT, values) if root == self._rank else (_NO_BYTES, None)
        )
        return pickle.loads(
            self._run(SCATTER_OBJECT, data, None, None, root, 0, None, None, counts)
        )

    def alltoall(self, values: Any) -> Any:
        data, counts = self._dump_each(ALLTOALL_OBJECT, values)
        return load_each(
            *self._run(ALLTOALL_OBJECT, data, None, None, None, 0, 0, None, counts, True)
        )

    def _refuse(self, collective: Collective, error: Exception) -> NoReturn:
        refusal = TypeError(f"the object cannot be pickled: {error}")
        refusal.__cause__ = error
        self._reject(collective.name, refusal)

    def _dump_each(self, collective: Collective, values: Any) -> tuple[np.ndarray, Any]:
        if type(values) is not list and not _is_sequence(values):
            who = "the root" if collective.from_root else "each rank"
            refusal = TypeError(f"{who} needs a list, got {type(values).__name__}")
            self._reject(collective.name, refusal)
        if len(values) != self._size:
            found = f"got {len(values)} objects for {self._size} ranks"
            self._reject(collective.name, ValueError(found))
        try:
            pickles = list(map(pickle.dumps, values, repeat(_PROTOCOL)))
        except Exception as error:
            self._refuse(collective, error)
        return np.frombuffer(b"".join(pickles), _BYTE), list(map(len, pickles))


def _is_sequence(values: Any) -> bool:
    return isinstance(values, Sequence | np.ndarray) and getattr(values, "ndim", 1) != 0


def load_each(
    data: np.ndarray | None, lengths: list[int], loads: Callable[[Any], Any] = pickle.loads
) -> list[Any] | None:
    """The objects whose pickles lie one after the other in `data`."""
    if data is None:
        return None
    view, start = data.data, 0
    return [loads(view[start : (start := start + length)]) for length in lengths]
