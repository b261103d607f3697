"""Saying which backend would run a call."""

from typing import Any

import numpy as np

from .. import arrays, dtypes, reductions
from ..collectives import ALLREDUCE, COLLECTIVES
from ..kernels.registry import Choice
from .engine import Engine

_OF_REDUCTIONS = ("minloc", "maxloc", "exact_sum", "exact_dot")
_MESSAGES = ("send", "recv", "sendrecv")


def explain(engine: Engine, name: str, x: Any, op: Any) -> Choice:
    engine.ring.check()
    name = str(name).strip().lower()
    if name in _MESSAGES:
        if not arrays.is_on_device(x):
            return engine.backends.choose_for_messages()
        from .device.messages import foresee

        operand = arrays.adopt(x)
        way = foresee(engine.ring, engine.backends, operand)
        return Choice(engine.backends.name_for(operand.device), *way)
    if name in _OF_REDUCTIONS:
        name, x = ALLREDUCE.name, None  # Whatever the array, they reduce on the host.
    if name == "allreduce_many":
        name, x = ALLREDUCE.name, x[0] if isinstance(x, list | tuple) and x else x
    if name not in COLLECTIVES:
        known = ", ".join([*COLLECTIVES, "allreduce_many", *_OF_REDUCTIONS, *_MESSAGES])
        raise ValueError(f"explain: unknown call {name!r}; expected one of {known}")
    collective = COLLECTIVES[name]
    operand = arrays.adopt(np.float32(0) if x is None else x)
    dtype = dtypes.native(operand.data.dtype)
    if collective.reduces and (reductions.is_function(op) or dtype in dtypes.EXTENDED):
        reason = "NumPy reduces what no backend has a kernel for, and this one moves it"
        return Choice(engine.backends.choose_for_messages().backend, "fallback", reason)
    reduction = (
        dtypes.check_reduction(reductions.name_of(op), dtype) if collective.reduces else None
    )
    return engine.backends.choose(collective, operand.device, dtype, reduction, operand.memory)
