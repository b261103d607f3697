"""Collectives of Python objects: pickles, moved as arrays of bytes."""

import pickle
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..collectives import ALLGATHERV, BROADCAST, GATHERV, SCATTERV, Collective
from .engine import Engine
from .requests import Options


def broadcast(engine: Engine, value: Any, root: Any) -> Any:
    values = [value] if root == engine.ring.rank else None
    data, _ = _move(engine, BROADCAST, "broadcast_object", values, root)
    return value if values else pickle.loads(data)


def allgather(engine: Engine, value: Any) -> list[Any]:
    return _split(*_move(engine, ALLGATHERV, "allgather_object", [value], 0))


def gather(engine: Engine, value: Any, root: Any) -> list[Any] | None:
    data, lengths = _move(engine, GATHERV, "gather_object", [value], root)
    return None if data is None else _split(data, lengths)


def scatter(engine: Engine, values: Any, root: Any) -> Any:
    name, size = "scatter_object", engine.ring.size
    if root != engine.ring.rank:
        values = None
    elif not isinstance(values, Sequence | np.ndarray):
        engine.reject(name, TypeError(f"the root needs a list, got {type(values).__name__}"))
    elif len(values) != size:
        engine.reject(name, ValueError(f"got {len(values)} objects for {size} ranks"))
    return pickle.loads(_move(engine, SCATTERV, name, values, root)[0])


def _move(
    engine: Engine, collective: Collective, name: str, values: Sequence[Any] | None, root: Any
) -> tuple[Any, list[int]]:
    data = counts = None
    if values is not None:
        try:
            pickles = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
        except Exception as error:
            refusal = TypeError(f"the object cannot be pickled: {error}")
            refusal.__cause__ = error
            engine.reject(name, refusal)
        data = np.frombuffer(b"".join(pickles), np.uint8)
        counts = tuple(map(len, pickles)) if collective is SCATTERV else None
    options = Options(root=root, counts=counts, label=name, internal=True)
    return engine.collective(collective, data, None, options, return_counts=True)


def _split(data: np.ndarray, lengths: list[int]) -> list[Any]:
    ends = accumulate(lengths)
    return [pickle.loads(data.data[end - n : end]) for end, n in zip(ends, lengths, strict=True)]
