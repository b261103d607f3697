"""Operators that run on a ring's communication stream, or whose inputs are still being made."""

from typing import Any

from ..dispatch.work import Work
from .attributes import ring
from .declarations import OPERATORS

LISTS = (list, tuple)


def result_of(value: Any) -> Any:
    """`value`, or its result if it is a Work; for a list, that of each item."""
    if isinstance(value, Work):
        return value.wait()
    if isinstance(value, LISTS) and any(isinstance(item, Work) for item in value):
        return [result_of(item) for item in value]
    return value


def when_ready(name: str, variables: dict[str, Any], *, collective: bool = True) -> Any:
    """Call operator `name` again on its inputs' results: now, or in turn on the ring's stream.

    `variables` is the operator's `locals()`.
    """
    operator = OPERATORS[name]
    arguments = {each: variables[each] for each in operator.parameters}
    arguments["use_calc_stream"] = True
    comm = ring(name, arguments["ring_id"])

    def run() -> Any:
        try:
            for each in operator.inputs:
                if isinstance(arguments[each], Work):
                    arguments[each] = arguments[each].wait()
        except Exception as error:
            if collective:  # The input may have failed on this rank alone.
                comm.reject(name, error)
            raise
        return operator.function(**arguments)

    if variables["use_calc_stream"]:
        return run()
    return comm.enqueue(run, *map(arguments.get, (*operator.inputs, "out", "like")))
