"""Calls as operators of a static program, which `to_static(full_graph=True)` builds.

Paddle runs independent operators on several threads, in any order. So each call takes a token from
the one before it, and the tokens' gradients order the backward pass in the same way.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from ..collectives import Shape
from ..gradients.tape import AnyCall, Needs, agree, number_of, require_gradient
from .eager import TAPE, EagerTape

_Meta = tuple[Shape, Any]
"""A value's shape and dtype."""
_INPUTS, _OUTPUTS = "abcdefg", ("token", "first", "second")
_TOKEN: _Meta = ((1,), paddle.float64)

_last_tokens: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_serials = itertools.count()


class _StaticTape(EagerTape):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor | paddle.pir.Value)

    def apply(self, call: AnyCall, *inputs: Any, origin: int = 0) -> Any:
        program, x = paddle.static.default_main_program(), inputs[0]
        if x is None:
            raise TypeError(f"{call.name}: a static program needs the shape of x on every rank")
        if paddle.pir.get_current_insertion_point().block().parent_op.name() != "builtin.module":
            raise NotImplementedError(
                f"{call.name} cannot be kept in order inside a branch or loop that depends on a "
                "tensor, or inside a PyLayer; use to_static without full_graph=True"
            )
        inputs = tuple(
            paddle.assign(v) if TAPE.is_tensor(v) and not _is_value(v) else v for v in inputs
        )
        x = inputs[0]
        if not x.stop_gradient and paddle.is_grad_enabled():
            require_gradient(call)
        is_tracked = not x.stop_gradient and call.lacks_gradient is None
        shapes = call.result_shapes(
            [tuple(v.shape) if _is_value(v) else np.shape(v) for v in inputs]
        )
        metas = [(shape if call.has_result else (0,), x.dtype) for shape in shapes]
        if (token := _last_tokens.get(program)) is None:
            token = paddle.zeros(*_TOKEN)
        after, *results = _node(call, inputs, metas, token, is_tracked)
        _last_tokens[program] = after if is_tracked else after + token
        return tuple(results) if call.outputs > 1 else results[0]


_STATIC_TAPE = _StaticTape()


def current_tape() -> EagerTape:
    return TAPE if paddle.in_dynamic_mode() else _STATIC_TAPE


def _is_value(value: Any) -> bool:
    return isinstance(value, paddle.pir.Value)


def _node(
    call: AnyCall, inputs: Sequence[Any], metas: list[_Meta], token: Any, is_tracked: bool
) -> list[Any]:
    """Add the call to the program. Gives the next token, holding its number, and its results."""

    def run(_: Any, *tensors: Any) -> list[Any]:
        if agree(call, Needs(is_tracked), 0).gradient > is_tracked:
            assert call.comm is not None
            reason = "another rank needs this call's gradient, so in a static program x must too"
            call.comm.reject(call.name, ValueError(reason))
        result = TAPE.run(call, tensors)
        number = paddle.full(_TOKEN[0], number_of(call), _TOKEN[1])
        return [number, *(result if call.outputs > 1 else [result])]

    def run_back(token_grad: Any, number: Any, x: Any, *rest: Any) -> list[Any]:
        grads, saved = rest[: call.outputs], rest[call.outputs :]
        if call.outputs > 1:  # An unused output has zeros here, and the last is the loss.
            grads = (*(grad if (grad != 0).any() else None for grad in grads[:-1]), grads[-1])
        grad = TAPE.pull_back(call, int(number.item()), grads, tuple(x.shape), saved)
        return [paddle.zeros(*_TOKEN), grad.contiguous()]

    def add(token: Any, x: Any) -> list[Any]:
        return _operator(run, [token, x, *inputs[1:]], [_TOKEN, *metas])

    def forward(ctx: Any, token: Any, x: Any, *others: Any) -> list[Any]:
        number, *results = outputs = add(token, x)
        ctx.constants, saved = _STATIC_TAPE.set_apart(call.saved(inputs, results))
        ctx.save_for_backward(number, x, *saved)
        return outputs

    def backward(ctx: Any, token_grad: Any, *grads: Any) -> list[Any]:
        number, x, *saved = ctx.saved_tensor()
        operands = [token_grad, number, x, *grads, *TAPE.put_together(ctx.constants, saved)]
        return [*_operator(run_back, operands, [_TOKEN, (x.shape, x.dtype)]), *[None] * len(others)]

    if not is_tracked:
        outputs = add(token, inputs[0])
        for each in outputs:
            each.stop_gradient = True
        return outputs
    ctx, others = StaticPyLayerContext(), list(filter(_is_value, inputs[1:]))
    arguments = partial(forward, ctx), [token, inputs[0], *others], partial(backward, ctx)
    return list(paddle.static.nn.static_pylayer(*arguments))


def _operator(function: Callable[..., Any], operands: list[Any], metas: list[_Meta]) -> list[Any]:
    """Add `function(*operands)` to the program. The first operand is a token."""
    constants = [None if _is_value(each) else each for each in operands]
    values = [each if _is_value(each) else operands[0] for each in operands]
    spare = len(_OUTPUTS) - len(metas)

    def run(*tensors: Any) -> tuple[Any, ...]:
        given = (
            x if fixed is None else fixed for x, fixed in zip(tensors, constants, strict=False)
        )
        with paddle.no_grad():
            return *function(*given), *(paddle.zeros(*_TOKEN) for _ in range(spare))

    def describe() -> tuple[Any, ...]:
        described = tuple(paddle.static.MetaTensor() for _ in _OUTPUTS)
        for meta, (shape, dtype) in zip(described, metas + [_TOKEN] * spare, strict=True):
            meta.set_shape(list(shape))
            meta.set_dtype(dtype)
        return described

    values += values[:1] * (len(_INPUTS) - len(values))
    return list(_python_operator(*values, run, describe, next(_serials))[: len(metas)])


# Paddle takes only functions with a fixed number of parameters, and tells them apart by a hash of
# the constant ones.
@paddle.static.register_op(
    name="mpicoll",
    infer_meta=lambda a, b, c, d, e, f, g, run, describe, serial: describe(),
    input_names=list(_INPUTS),
    output_names=list(_OUTPUTS),
)
def _python_operator(
    a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, run: Any, describe: Any, serial: int
) -> Any:
    return run(a, b, c, d, e, f, g)
