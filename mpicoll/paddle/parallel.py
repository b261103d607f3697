"""Data-parallel training: every rank has the same model, and gradients are averaged."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import paddle

from ..communicator import Communicator
from ..errors import MismatchError, name_ranks
from ..gradients.interface import as_communicator
from .eager import untraced


class DataParallel(paddle.nn.Layer):
    """`layers`, with its gradients averaged over the ranks at the end of each backward pass.

    Making it is collective: all ranks of `comm`, by default ring 0, get rank 0's parameters and
    buffers. Ranks whose models differ raise MismatchError. A rank that did not use a parameter
    counts as a gradient of zero, and one with a true attribute `no_sync` is left alone.
    """

    def __init__(self, layers: Any, *, comm: Communicator | None = None) -> None:
        super().__init__()
        self.comm = as_communicator(comm)
        if not isinstance(layers, paddle.nn.Layer):
            error = TypeError(f"layers must be a paddle.nn.Layer, got {type(layers).__name__}")
            self.comm.reject("DataParallel", error)
        self._layers = layers
        named = [*layers.named_parameters(), *layers.named_buffers()]
        shared = {name: x for name, x in named if not getattr(x, "no_sync", False)}
        _check_alike(self.comm, shared)
        for tensor in shared.values():
            self.comm.broadcast(tensor, out=tensor)
        if layers in _averagers:
            _averagers[layers].is_on = False
        parameters = [x for name, x in layers.named_parameters() if name in shared]
        self._averager = _averagers[layers] = _Averager(self.comm, parameters)
        if type(self).forward is DataParallel.forward:
            # to_static refuses positional arguments that have no names, so they get the layer's.
            forward: Any = FunctionType(DataParallel.forward.__code__, globals())
            forward.__signature__ = inspect.signature(type(layers).forward)
            self.forward = MethodType(forward, self)  # type: ignore[method-assign]

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """What `layers` gives."""
        return _watched(self._averager, self._layers(*inputs, **keywords))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only accumulate. The next one outside averages the sums."""
        before, self._averager.is_on = self._averager.is_on, False
        try:
            yield
        finally:
            self._averager.is_on = before

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """That of `layers`, so that a checkpoint also loads without this wrapper."""
        return self._layers.state_dict(*args, **kwargs)

    def set_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load into `layers`, on this rank."""
        return self._layers.set_state_dict(*args, **kwargs)

    set_dict = load_dict = set_state_dict


class _Averager:
    """Waiting for the end of the backward pass keeps the ranks in step whatever each has used."""

    def __init__(self, comm: Communicator, parameters: list[Any]) -> None:
        self.is_on, self.is_due = True, False
        self._comm = comm
        self._parameters = [x for x in parameters if x.is_floating_point() or x.is_complex()]
        for parameter in self._parameters:
            # A frozen parameter takes no hook, but may be trained later.
            frozen, parameter.stop_gradient = parameter.stop_gradient, False
            parameter.register_hook(partial(_on_gradient, ref(self), parameter.shape))
            parameter.stop_gradient = frozen

    def schedule(self, _: Any = None) -> None:
        if self.is_on and not self.is_due:
            self.is_due = True
            # Paddle has no public hook for the end of a backward pass; its AMP uses this one too.
            paddle.base.core.eager._add_backward_final_hook(self._average)

    def _average(self) -> None:
        if not self.is_due:
            return
        self.is_due = False
        # Fleet's mixed precision moves each gradient into a float32 `main_grad`.
        grads = [x.main_grad if hasattr(x, "main_grad") else x.grad for x in self._parameters]
        anywhere = self._comm.allreduce(np.array([grad is not None for grad in grads], bool), "max")
        used = []
        for parameter, grad in compress(zip(self._parameters, grads, strict=True), anywhere):
            if grad is None and hasattr(parameter, "main_grad"):
                grad = parameter.main_grad = paddle.zeros_like(parameter, "float32")
            elif grad is None:
                parameter.grad = paddle.zeros_like(parameter)
            used.append(parameter.grad if grad is None else grad)
        self._comm.allreduce_many(used, "avg", out=used)


_averagers: WeakKeyDictionary[Any, _Averager] = WeakKeyDictionary()
"""Each lives as long as its layer. A wrapper is collected at a different moment on each rank."""


def _on_gradient(averager: "ref[_Averager]", shape: Any, grad: Any) -> Any:
    """Makes a sparse gradient dense. The reference is weak, as no collector sees Paddle's hooks."""
    if (alive := averager()) is not None:
        alive.schedule()
    if grad is None or not grad.is_selected_rows():
        return None
    rows, values = paddle.to_tensor(grad.rows(), "int64"), paddle.to_tensor(grad.numpy())
    return paddle.zeros(shape, grad.dtype).index_add_(rows, 0, values)


@untraced
def _watched(averager: _Averager, outputs: Any) -> Any:
    """Have a rank take part even if its backward pass reaches no parameter."""
    if paddle.in_dynamic_mode():
        averager.is_due = False  # In case the last backward pass failed halfway.
        for each in paddle.utils.flatten(outputs):
            if isinstance(each, paddle.Tensor) and not each.stop_gradient and not each.is_leaf:
                each.register_hook(averager.schedule)
    return outputs


def _check_alike(comm: Communicator, tensors: dict[str, Any]) -> None:
    mine = [f"{name}: {x.dtype} {list(x.shape)}" for name, x in tensors.items()]
    first = comm.broadcast_object(mine)
    pairs = zip([*first, "nothing"], [*mine, "nothing"], strict=False)
    differences = comm.allgather_object(next((pair for pair in pairs if pair[0] != pair[1]), None))
    for rank, difference in enumerate(differences):
        if difference is not None:
            raise MismatchError(
                f"DataParallel: the ranks' models differ. Where rank 0 has {difference[0]}, "
                f"{name_ranks([rank], comm.hosts)} has {difference[1]}"
            )
