"""Collectives of Python objects: pickles, moved as arrays of bytes."""

import pickle
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..collectives import ALLGATHERV, BROADCAST, GATHERV, SCATTERV, Collective
from ..kernels.channel import MISS
from .direct import run_uneven
from .engine import Engine
from .requests import Options
from .stream import Stream

_BYTE = np.dtype(np.uint8)


class Objects:
    def __init__(self, engine: Engine, stream: Stream) -> None:
        self._engine, self._stream = engine, stream
        self._rank, self._size = engine.ring.rank, engine.ring.size
        self._replay = engine.shortcuts.replay

    def broadcast(self, value: Any, root: Any) -> Any:
        name, is_root = "broadcast_object", root == self._rank
        data = self._move(BROADCAST, name, self._dump(name, value) if is_root else None, root)
        return value if is_root else pickle.loads(data)

    def allgather(self, value: Any) -> Any:
        return self._gather(ALLGATHERV, "allgather_object", value, 0)

    def gather(self, value: Any, root: Any) -> Any:
        return self._gather(GATHERV, "gather_object", value, root)

    def scatter(self, values: Any, root: Any) -> Any:
        name, size = "scatter_object", self._size
        if root != self._rank:
            return pickle.loads(self._move(SCATTERV, name, None, root))
        if not isinstance(values, Sequence | np.ndarray):
            self._reject(name, TypeError(f"the root needs a list, got {type(values).__name__}"))
        if len(values) != size:
            self._reject(name, ValueError(f"got {len(values)} objects for {size} ranks"))
        pickles = [self._dump(name, value) for value in values]
        counts = tuple(map(len, pickles))
        return pickle.loads(self._move(SCATTERV, name, b"".join(pickles), root, counts))

    def _gather(self, collective: Collective, name: str, value: Any, root: Any) -> Any:
        lengths = [0] * self._size
        data = self._move(collective, name, self._dump(name, value), root, None, lengths)
        if data is None:
            return None
        view, ends = data.data, accumulate(lengths)
        return [pickle.loads(view[end - n : end]) for end, n in zip(ends, lengths, strict=True)]

    def _dump(self, name: str, value: Any) -> bytes:
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            refusal = TypeError(f"the object cannot be pickled: {error}")
            refusal.__cause__ = error
        self._reject(name, refusal)
        raise AssertionError

    def _reject(self, name: str, error: Exception) -> None:
        self._stream.call(self._engine.reject, name, error)

    def _move(
        self,
        collective: Collective,
        name: str,
        data: bytes | None,
        root: Any,
        counts: tuple[int, ...] | None = None,
        tally: Any = 0,
    ) -> Any:
        x = None if data is None else np.frombuffer(data, _BYTE)
        if (result := self._replay(name, x, None, counts, root, tally)) is MISS:
            options = Options(root=root, counts=counts, label=name)
            result = self._stream.call(
                run_uneven, self._engine, collective, x, None, options, tally
            )
        return result
