"""The c_allreduce and c_reduce operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..collectives import ALLREDUCE, REDUCE, Shape
from ..communicator import Communicator
from ..dtypes import ReductionName
from ..errors import MismatchError, name_ranks
from . import local
from .attributes import ring
from .declarations import Arguments, Gradient, GradientRule, as_collective, declare
from .queueing import is_indirect, when_ready

_REDUCE_TYPES: dict[int, ReductionName] = {0: "sum", 1: "prod", 2: "max", 3: "min"}


def _named(function: Callable[..., Any], name: str, summary: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _allreduce(op: ReductionName, gradient: GradientRule = None) -> Callable[..., Any]:
    name = f"c_allreduce_{op}"

    def operator(
        x: Any,
        ring_id: int = 0,
        use_calc_stream: bool = True,
        use_model_parallel: bool = False,
        cond: Any = None,
        out: Any = None,
    ) -> Any:
        if cond is None and not is_indirect(x, out):
            return ring(name, ring_id).allreduce(x, op, out=out, async_op=not use_calc_stream)
        if not use_calc_stream or is_indirect(x, out):
            return when_ready(name, locals())
        return _allreduce_if(name, ring(name, ring_id), x, op, cond, out)

    summary = f"The {op} of all ranks' `x`, on each. A false `cond` gives a copy of `x` instead."
    return declare(as_collective(ALLREDUCE), gradient)(_named(operator, name, summary))


def _allreduce_if(
    name: str, comm: Communicator, x: Any, op: ReductionName, cond: Any, out: Any
) -> Any:
    # A rank that skipped alone would pair its next allreduce with its peers' present one.
    try:
        flag = local.on_host(local.adopt(cond, "cond"))
        if flag.size != 1:
            raise ValueError(f"cond must be one bool, got shape {flag.shape}")
    except Exception as error:
        comm.reject(name, error)
    votes = comm.allgather(flag.reshape(1).astype(bool))
    if votes.all():
        return comm.allreduce(x, op, out=out)
    if votes.any():
        true, false = (name_ranks(np.flatnonzero(v).tolist(), comm.hosts) for v in (votes, ~votes))
        raise MismatchError(
            f"{name}: cond is true for {true} and false for {false}; it must be the same on all"
        )
    return local.copied(x, out)


def _reduce(op: ReductionName, gradient: GradientRule = None) -> Callable[..., Any]:
    name = f"c_reduce_{op}"

    def operator(
        x: Any, root_id: int = 0, ring_id: int = 0, use_calc_stream: bool = True, out: Any = None
    ) -> Any:
        if is_indirect(x, out):
            return when_ready(name, locals())
        return ring(name, ring_id).reduce(
            x, op, root=root_id, out=out, async_op=not use_calc_stream
        )

    summary = f"The {op} of all ranks' `x` on rank `root_id`, and None on the others."
    return declare(as_collective(REDUCE), gradient)(_named(operator, name, summary))


def _gradient_of_sum(arguments: Arguments) -> Gradient:
    # Under model parallelism every rank holds the same loss, which must count only once.
    return Gradient("c_identity" if arguments["use_model_parallel"] else "c_allreduce_sum")


def _gradient_of_avg(arguments: Arguments) -> Gradient | None:
    return None if arguments["use_model_parallel"] else Gradient("c_allreduce_avg")


c_allreduce_sum = _allreduce("sum", _gradient_of_sum)
c_allreduce_prod = _allreduce("prod")
c_allreduce_max = _allreduce("max")
c_allreduce_min = _allreduce("min")
c_allreduce_avg = _allreduce("avg", _gradient_of_avg)

c_reduce_sum = _reduce("sum", Gradient("c_broadcast", renamed={"root": "root_id"}))
c_reduce_prod = _reduce("prod")
c_reduce_max = _reduce("max")
c_reduce_min = _reduce("min")
c_reduce_avg = _reduce("avg")


def _reduction(reduce_type: Any) -> ReductionName:
    try:
        return _REDUCE_TYPES[reduce_type]
    except (KeyError, TypeError):
        choices = ", ".join(f"{number} ({op})" for number, op in _REDUCE_TYPES.items())
        raise ValueError(f"unknown reduce_type {reduce_type!r}; expected {choices}") from None


def _typed_shape(arguments: Arguments) -> Shape:
    _reduction(arguments["reduce_type"])
    return as_collective(ALLREDUCE)(arguments)


def _typed_gradient(arguments: Arguments) -> Gradient | None:
    return Gradient("c_allreduce_sum") if _reduction(arguments["reduce_type"]) == "sum" else None


@declare(_typed_shape, _typed_gradient)
def c_allreduce(
    x: Any, reduce_type: int = 0, ring_id: int = 0, use_calc_stream: bool = True, out: Any = None
) -> Any:
    """All ranks' `x` reduced by `reduce_type`: 0 sum, 1 prod, 2 max, 3 min."""
    if is_indirect(x, out):
        return when_ready("c_allreduce", locals())
    comm = ring("c_allreduce", ring_id)
    try:
        op = _reduction(reduce_type)
    except ValueError as error:
        comm.reject("c_allreduce", error)
    return comm.allreduce(x, op, out=out, async_op=not use_calc_stream)
