"""Operators that run on a ring's stream, or whose input is still being made or is trainable."""

import sys
from typing import Any

from numpy import ndarray

from ..dispatch.work import Work
from .attributes import naming, ring
from .declarations import OPERATORS

LISTS = (list, tuple)


def result_of(value: Any) -> Any:
    """`value`, or its result if it is a Work; for a list, that of each item."""
    if isinstance(value, Work):
        return value.wait()
    if isinstance(value, LISTS) and any(isinstance(item, Work) for item in value):
        return [result_of(item) for item in value]
    return value


def is_indirect(x: Any, out: Any = None) -> bool:
    """Whether a call on `x` has to go through `when_ready`."""
    return type(x) is not ndarray and (isinstance(x, Work) or _losing_framework(x, out) is not None)


def keep_gradient(name: str, x: Any, out: Any = None, arguments: Any = None) -> None:
    """Refuse an `x` that autograd follows: the result of operator `name` would not lead to it."""
    if (framework := _losing_framework(x, out)) is None:
        return
    operator = OPERATORS[name]
    remedy = f"pass {operator.inputs[0]}.detach() or call it in {framework}.no_grad()"
    if operator.gradient(arguments or operator.defaults) is not None:
        remedy = f"use mpicoll.{framework}.ops.{name}, or for the values alone {remedy}"
    raise ValueError(f"{operator.inputs[0]} needs a gradient, which would be lost; {remedy}")


def when_ready(name: str, variables: dict[str, Any]) -> Any:
    """Call operator `name` again on its inputs' results: now, or in turn on the ring's stream.

    `variables` is the operator's `locals()`.
    """
    operator = OPERATORS[name]
    arguments = {each: variables[each] for each in operator.parameters}
    arguments["use_calc_stream"] = True
    comm, out, refusal = ring(name, arguments["ring_id"]), arguments.get("out"), None
    try:
        keep_gradient(name, arguments["x"], out, arguments)  # Here, as no_grad is for one thread.
    except ValueError as error:
        refusal = naming(name, error)

    def run() -> Any:
        try:
            if refusal is not None:
                raise refusal
            for each in operator.inputs:
                if isinstance(arguments[each], Work):
                    arguments[each] = arguments[each].wait()
            if _losing_framework(x := arguments["x"], out) and x.is_leaf:
                arguments["x"] = x.detach()
            keep_gradient(name, arguments["x"], out, arguments)
        except Exception as error:
            if not operator.is_local:  # The input may have failed on this rank alone.
                comm.reject(name, error)
            raise
        return operator.function(**arguments)

    if variables["use_calc_stream"]:
        return run()
    return comm.enqueue(run, *map(arguments.get, (*operator.inputs, "out", "like")))


def _losing_framework(x: Any, out: Any) -> str | None:
    """The framework that is recording a gradient for `x`, unless the call only updates `x`."""
    if x is out or not (getattr(x, "requires_grad", 0) or not getattr(x, "stop_gradient", 1)):
        return None
    framework = "paddle" if hasattr(x, "stop_gradient") else "torch"
    in_place = hasattr(out, "data_ptr") and out.data_ptr() == x.data_ptr()
    return framework if not in_place and sys.modules[framework].is_grad_enabled() else None
