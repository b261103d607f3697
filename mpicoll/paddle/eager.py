"""Calls as nodes of Paddle's dynamic graph."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import paddle
from paddle.jit.sot.utils import no_eval_frame

from ..gradients.tape import AnyCall, Needs, Tape, number_of

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Keep `to_static` from rewriting `function` and its callees. By default it ends a graph."""
    as_written: Any = wraps(function)(no_eval_frame(function))
    paddle.jit.marker.force_dynamic(as_written)
    paddle.jit.not_to_static(as_written)
    return as_written


class EagerTape(Tape):
    tensor_name = "paddle.Tensor"

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor)

    def needs(self, inputs: Sequence[Any]) -> Needs:
        return Needs(paddle.is_grad_enabled() and bool(self.tracked(inputs)))

    def tracked(self, inputs: Sequence[Any]) -> list[Any]:
        return [x for x in inputs if self.is_tensor(x) and not x.stop_gradient]

    def detached(self, tensor: Any) -> Any:
        return tensor if tensor.stop_gradient else tensor.detach()

    def empty(self, like: Any) -> Any:
        dtype, place = ("float32", paddle.CPUPlace()) if like is None else (like.dtype, like.place)
        # One that is made empty has no storage, which some operators of a static program refuse.
        return paddle.to_tensor([0], dtype, place)[:0]

    def anchor(self, lacking: Needs) -> Any:
        if not paddle.is_grad_enabled():
            raise ValueError("another rank needs this call's gradient, but here it is in no_grad")
        return paddle.to_tensor([], "float32", stop_gradient=False)

    def record(self, call: AnyCall, inputs: Sequence[Any], anchor: Any, origin: int) -> Any:
        # Paddle wants a gradient for each tensor among the arguments, so the others are hidden.
        return _Layer.apply(lambda: (call, inputs), *(self.tracked(inputs) or [anchor]))


TAPE = EagerTape()


class _Layer(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, hidden: Callable[[], Any], *tracked: Any) -> Any:
        call, inputs = hidden()
        result = TAPE.run(call, inputs)
        ctx.call, ctx.number, ctx.is_input = call, number_of(call), tracked[0] is inputs[0]
        ctx.shape = tuple(tracked[0].shape if inputs[0] is None else inputs[0].shape)
        ctx.blank = TAPE.empty(tracked[0])
        saved = call.saved(inputs, result if call.outputs > 1 else [result])
        ctx.others, tensors = TAPE.set_apart(saved)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(call.outputs == 1)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = TAPE.put_together(ctx.others, ctx.saved_tensor())
        grad = TAPE.pull_back(ctx.call, ctx.number, grads, ctx.shape, saved)
        return grad if ctx.is_input else ctx.blank
