"""Getting calls onto the fast path that did not go there as they stood.

Each returns MISS, having done nothing, where the fast path does not know the call or a tensor is
refused. The full path then runs it, or tells the peers what is wrong.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import NUMPY_SCALAR, PYTHON_SCALAR, present
from ..arrays.frameworks import Framework, known
from ..collectives import Collective
from ..dtypes import REDUCIBLE
from ..kernels.channel import MISS
from .engine import Engine
from .requests import Options

_SCALAR_FORMS: dict[type, int] = dict.fromkeys((bool, int, float, complex), PYTHON_SCALAR)
_SCALAR_FORMS |= {dtype.type: NUMPY_SCALAR for dtype in REDUCIBLE}


def replay_viewed(
    replay: Callable[..., Any],
    collective: Collective,
    x: Any,
    out: Any,
    op: Any,
    root: Any,
    axis: Any,
    like: Any = None,
) -> Any:
    """Replay a collective on tensors or on a scalar, through NumPy views of them."""
    sender = known.get(type(x))
    if out is not None:
        receiver = known.get(type(out))
    else:
        receiver = sender if like is None else known.get(type(like))
    if receiver is None and (sender is None or out is None):
        form = _SCALAR_FORMS.get(type(x))
        if form is None or out is not None or like is not None or collective.from_root:
            return MISS
        result = replay(collective, np.array(x), None, op, root, axis)
        return result if result is MISS or result is None else present(result, None, form)
    try:
        source = x if sender is None else sender.peek(x)
        target = source if out is x else out
        if receiver is not None:
            if out is None:
                if like is not None:
                    receiver.peek(like)
            elif not receiver.mutable:
                return MISS
            elif out is not x:
                target = receiver.peek(out)
    except Exception:
        return MISS
    result = replay(collective, source, None if out is None else target, op, root, axis)
    if result is MISS or result is None or receiver is None:
        return result
    return _in_its_type(receiver, result, out)


def _in_its_type(receiver: Framework, result: np.ndarray, out: Any) -> Any:
    if out is None:
        return receiver.wrap(result)
    receiver.will_write(out)
    return out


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
    result = replay(_entry_in_turn(engine), collective, x, out, op, root, axis, like)
    if result is MISS:
        return engine.collective(collective, x, out, Options(op, root, axis), like)
    return result


def run_uneven(
    engine: Engine,
    collective: Collective,
    x: Any,
    out: Any,
    options: Options,
    tally: Any,
    like: Any = None,
) -> Any:
    """The same for an uneven call. A list for `tally` gets the rows from each rank."""
    name, counts = options.label or collective, engine.repertoire.known_counts(options.counts)
    result = replay(_entry_in_turn(engine), name, x, out, counts, options.root, tally, like)
    if result is MISS:
        return engine.collective(collective, x, out, options, like, tally)
    return result


def replay(
    entry: Callable[..., Any], name: Any, x: Any, out: Any, op: Any, root: Any, axis: Any, like: Any
) -> Any:
    """Offer a collective to `entry` as it stands, and then through views."""
    if like is not None or (result := entry(name, x, out, op, root, axis)) is MISS:
        return replay_viewed(entry, name, x, out, op, root, axis, like)
    return result


def _entry_in_turn(engine: Engine) -> Callable[..., Any]:
    engine.ring.check()
    return engine.shortcuts.replay_in_turn
