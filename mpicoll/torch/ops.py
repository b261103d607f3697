"""The operators of mpicoll.ops that have a gradient, for autograd. Arguments are as there."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ..ops import OPERATORS
from ..ops.attributes import ring
from ..ops.declarations import Gradient, Operator
from . import graph


def _differentiable(name: str) -> Callable[..., Any]:
    operator = OPERATORS[name]
    positions = list(operator.signature.parameters)

    @wraps(operator.function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(positions, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs) or not arguments.keys() <= set(positions):
            operator.bind(*args, **kwargs)  # It raises, and says what the operator takes.
        return _call(operator, {**operator.defaults, **arguments})

    call.__module__ = __name__
    return call


def _call(operator: Operator, arguments: dict[str, Any]) -> Any:
    name, x = operator.name, arguments.get(operator.inputs[0])
    if arguments.get("out") is not None or not arguments.get("use_calc_stream", True):
        raise ValueError(
            f"{name}: autograd cannot follow out= or use_calc_stream=False; "
            f"mpicoll.ops.{name} takes them"
        )
    if "like" in arguments:  # Only the root has an input, so only it knows.
        anchor = graph.tracked_anywhere(ring(name, arguments["ring_id"]), x)
    else:
        anchor = x if graph.is_tracked(x) else None
    if anchor is None:
        return _run(operator, arguments)
    if (gradient := operator.gradient(arguments)) is None:
        raise ValueError(f"{name} has no gradient with these attributes; pass a detached tensor")
    return _Operator.apply(anchor, (operator, gradient, arguments))


def _run(operator: Operator, arguments: dict[str, Any]) -> Any:
    given = {name: graph.detached(value) for name, value in arguments.items()}
    first = operator.inputs[0]
    x = given.get(first)
    if "like" in given and ring(operator.name, given["ring_id"]).rank != given["root"]:
        given[first] = None
        if given["like"] is None:
            given["like"] = graph.ON_HOST if x is None else x
    return graph.or_empty(operator.function(**given), x)


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, call: tuple[Operator, Gradient, dict[str, Any]]) -> Any:
        operator, gradient, arguments = call
        result = _run(operator, arguments)
        several = len(operator.outputs) > 1
        outputs = dict(zip(operator.outputs, result if several else [result], strict=True))
        values = {
            **arguments,
            **{name: outputs[name] for name in gradient.saved if name in outputs},
        }
        ctx.saved = [name for name in gradient.saved if isinstance(values[name], torch.Tensor)]
        ctx.save_for_backward(*(values[name] for name in ctx.saved))
        ctx.attributes = {name: arguments[name] for name in operator.defaults if name != "like"}
        ctx.attributes |= {name: values[name] for name in gradient.saved if name not in ctx.saved}
        is_input = anchor is arguments.get(operator.inputs[0])
        ctx.gradient, ctx.position = gradient, operator.outputs.index(gradient.output)
        ctx.shape = anchor.shape if is_input else None
        ctx.set_materialize_grads(not several)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        gradient = ctx.gradient
        if sum(grad is not None for grad in grads) > (grads[ctx.position] is not None):
            raise RuntimeError(
                f"{gradient.operator} carries only the gradient of {gradient.output}; "
                "detach the operator's other output"
            )
        if (grad := grads[ctx.position]) is None:
            return None, None
        forward = ctx.attributes | dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
        adjoint = OPERATORS[gradient.operator]
        arguments = {**adjoint.defaults, **gradient.arguments(forward, grad)}
        if adjoint.gradient(arguments) is not None:
            result = _call(adjoint, arguments)
        elif torch.is_grad_enabled():
            raise RuntimeError(f"{adjoint.name} has no gradient, so create_graph=True cannot work")
        else:
            result = _run(adjoint, arguments)
        return None if ctx.shape is None else graph.fitted(result, ctx.shape), None


alltoall = _differentiable("alltoall")
c_allgather = _differentiable("c_allgather")
c_allreduce = _differentiable("c_allreduce")
c_allreduce_avg = _differentiable("c_allreduce_avg")
c_allreduce_sum = _differentiable("c_allreduce_sum")
c_broadcast = _differentiable("c_broadcast")
c_concat = _differentiable("c_concat")
c_embedding = _differentiable("c_embedding")
c_identity = _differentiable("c_identity")
c_reduce_sum = _differentiable("c_reduce_sum")
c_reducescatter = _differentiable("c_reducescatter")
c_softmax_with_cross_entropy = _differentiable("c_softmax_with_cross_entropy")
c_split = _differentiable("c_split")
global_gather = _differentiable("global_gather")
global_scatter = _differentiable("global_scatter")
mp_allreduce_sum = _differentiable("mp_allreduce_sum")
