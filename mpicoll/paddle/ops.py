"""The operators of mpicoll.ops that have a gradient, for autograd. Arguments are as there."""

from collections.abc import Callable
from typing import Any

from ..gradients.operator import differentiable
from ..ops.declarations import Operator
from .eager import untraced
from .static import current_tape


def _call(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return current_tape().operate(operator, args, kwargs)


def _operator(name: str) -> Callable[..., Any]:
    return untraced(differentiable(name, _call, __name__))


alltoall = _operator("alltoall")
c_allgather = _operator("c_allgather")
c_allreduce = _operator("c_allreduce")
c_allreduce_avg = _operator("c_allreduce_avg")
c_allreduce_sum = _operator("c_allreduce_sum")
c_broadcast = _operator("c_broadcast")
c_concat = _operator("c_concat")
c_embedding = _operator("c_embedding")
c_identity = _operator("c_identity")
c_reduce_sum = _operator("c_reduce_sum")
c_reducescatter = _operator("c_reducescatter")
c_softmax_with_cross_entropy = _operator("c_softmax_with_cross_entropy")
c_split = _operator("c_split")
global_gather = _operator("global_gather")
global_scatter = _operator("global_scatter")
mp_allreduce_sum = _operator("mp_allreduce_sum")
