"""Getting calls onto the fast path that did not go there as they stood."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import frameworks
from ..collectives import Collective
from ..kernels.channel import MISS
from .engine import Engine
from .requests import Options


def replay_viewed(
    replay: Callable[..., Any],
    collective: Collective,
    x: Any,
    out: Any,
    op: Any,
    root: Any,
    axis: Any,
) -> Any:
    """Replay a call on tensors or on a float through NumPy views of them, or return MISS."""
    kind = type(x)
    if (framework := frameworks.known.get(kind)) is None:
        if kind is not float or out is not None or not collective.reduces:
            return MISS
        result = replay(collective, np.array(x), None, op, root, axis)
        return result if result is MISS or result is None else float(result)
    if out is not None and not (type(out) is kind and framework.mutable):
        return MISS
    try:
        source = framework.view(x)
        target = source if out is x else None if out is None else framework.view(out)
    except Exception:
        return MISS  # The full path tells the peers what is wrong.
    result = replay(collective, source, target, op, root, axis)
    if result is MISS or result is None:
        return result
    return framework.wrap(result) if out is None else out


def run(
    engine: Engine,
    collective: Collective,
    x: Any,
    out: Any,
    op: Any,
    root: Any,
    axis: Any,
    like: Any,
) -> Any:
    """Run a call on a thread that has the ring to itself."""
    if like is None and not engine.ring.closed and not engine.ring.broken:
        replay = engine.shortcuts.replay_in_turn
        result = replay(collective, x, out, op, root, axis)
        if result is MISS:
            result = replay_viewed(replay, collective, x, out, op, root, axis)
        if result is not MISS:
            return result
    return engine.collective(collective, x, out, Options(op, root, axis), like)
