"""Operators that run on a ring's communication stream, or whose inputs are still being made."""

from typing import Any

from ..streams import Work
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
    arguments = {each: variables[each] for each in operator.signature.parameters}
    comm = ring(name, arguments["ring_id"])

    def run() -> Any:
        try:
            ready = arguments | {each: result_of(arguments[each]) for each in operator.inputs}
        except Exception as error:
            if collective:  # The input may have failed on this rank alone.
                comm.reject(name, error)
            raise
        ready["use_calc_stream"] = True
        return operator.function(**ready)

    if arguments["use_calc_stream"]:
        return run()
    placed = (*operator.inputs, "out", "like")
    return comm.enqueue(run, *(arguments.get(each) for each in placed))
