"""comm.empty: checking and agreeing on an array that the ring's backend allocates."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import dtypes
from ..arrays import CPU
from ..collectives import as_integer
from .engine import Engine
from .requests import Request


def empty(engine: Engine, shape: Any, dtype: Any) -> np.ndarray:
    try:
        lengths = shape if isinstance(shape, Iterable) else [shape]
        shape = tuple(as_integer("each length", length) for length in lengths)
        if any(length < 0 for length in shape):
            raise ValueError(f"shape {shape} has a negative length")
        dtypes.check_movable(dtype := np.dtype(dtype))
    except (TypeError, ValueError) as error:
        engine.reject("empty", error)
    request = Request("empty", dtype=dtypes.encode(dtypes.native(dtype)), shape=shape, device=CPU)
    return engine.meet(request, lambda: engine.channel.empty(shape, dtype))
