"""Calls as nodes of PyTorch's graph: for both modes of autograd, and torch.func's transforms."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.func import debug_unwrap

from ..gradients.collective import CollectiveCall
from ..gradients.tape import AnyCall, Needs, Tape, number_of

_ON_HOST = torch.empty(0, device="cpu")


class _TorchTape(Tape):
    tensor_name = "torch.Tensor"

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def needs(self, inputs: Sequence[Any]) -> Needs:
        gradient, tangent, transforms = False, False, 0
        for x in filter(self.is_tensor, inputs):
            layers = [x]
            while (inner := debug_unwrap(layers[-1], recurse=False)) is not layers[-1]:
                layers.append(inner)
            transforms = max(transforms, len(layers) - 1)
            gradient |= x.requires_grad and torch.is_grad_enabled()
            if x.ndim == layers[-1].ndim:  # A batch cannot be unpacked; its rule asks again.
                tangent |= forward_ad.unpack_dual(x).tangent is not None
        return Needs(gradient, tangent, transforms)

    def detached(self, tensor: Any) -> Any:
        return tensor.detach() if tensor.requires_grad else tensor

    def empty(self, like: Any) -> Any:
        return _ON_HOST if like is None else like.new_empty(0)

    def anchor(self, lacking: Needs) -> Any:
        if lacking.gradient and not torch.is_grad_enabled():
            raise ValueError("another rank needs this call's gradient, but here it is in no_grad")
        anchor = torch.empty(0, requires_grad=lacking.gradient)
        try:
            return forward_ad.make_dual(anchor, torch.empty(0)) if lacking.tangent else anchor
        except RuntimeError as error:
            raise ValueError(f"another rank's x has a tangent, but here: {error}") from None

    def record(self, call: AnyCall, inputs: Sequence[Any], anchor: Any, origin: int) -> Any:
        return _Node.apply(call, origin, anchor, *inputs)


TAPE = _TorchTape()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(call: AnyCall, origin: int, anchor: Any, *inputs: Any) -> Any:
        return TAPE.run(call, inputs)

    # PyTorch asks for it in every call, which would double the cost of a small one.
    forward.__func__.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]

    @staticmethod
    def setup_context(ctx: Any, arguments: Sequence[Any], result: Any) -> None:
        call, _, _, *inputs = arguments
        ctx.call, ctx.number = call, number_of(call)
        ctx.shape = tuple(getattr(inputs[0], "shape", ()))
        saved = call.saved(inputs, result if call.outputs > 1 else [result])
        ctx.saved, tensors = TAPE.set_apart(saved)
        ctx.save_for_backward(*tensors)
        ctx.other_inputs, tensors = TAPE.set_apart(inputs[1:])
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(call.outputs == 1)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        saved = TAPE.put_together(ctx.saved, ctx.saved_tensors)
        grad = TAPE.pull_back(ctx.call, ctx.number, grads, ctx.shape, saved)
        others = [None] * len(ctx.other_inputs)
        return None, None, None, grad if ctx.needs_input_grad[3] else None, *others

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        call = ctx.call
        if call.lacks_gradient or not call.is_linear:
            reason = call.lacks_gradient or f"{call.name} has a gradient in reverse mode only"
            raise NotImplementedError(f"no tangent can be carried: {reason}")
        others = TAPE.put_together(ctx.other_inputs, ctx.saved_tensors)
        return TAPE.apply(call, tangents[3], *others, origin=-ctx.number)

    @staticmethod
    def vmap(
        info: Any, dims: Sequence[Any], call: AnyCall, origin: int, anchor: Any, *inputs: Any
    ) -> Any:
        if isinstance(call, CollectiveCall):
            return _as_one_call(call, inputs[0].movedim(dims[3], -1), origin)
        if not call.is_local and call.comm is not None:
            call.comm.allreduce(np.empty((info.batch_size, 0)))  # Refuses unequal batches.
        columns = [
            x.unbind(dim) if isinstance(dim, int) else [x] * info.batch_size
            for x, dim in zip(inputs, dims[3:], strict=True)
        ]
        results = [TAPE.apply(call, *row, origin=origin) for row in zip(*columns, strict=True)]
        if call.outputs == 1:
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * call.outputs


def _as_one_call(call: CollectiveCall, batch: Any, origin: int) -> tuple[Any, int]:
    """The results of a batch that lies along the last axis, and the axis that they lie along."""
    if call.reads_input:
        try:
            call.result_shapes([tuple(batch.shape[:-1])])
        except ValueError as error:
            call.comm.reject(call.name, error)
    if batch.ndim == 1 and call.collective.joins:
        batch = batch[None]
    result = TAPE.apply(call.with_trailing_axis(), batch, origin=origin)
    if not call.has_result:
        result = result.reshape(0, batch.shape[-1])
    return result, result.ndim - 1
