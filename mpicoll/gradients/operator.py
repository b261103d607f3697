"""An operator of mpicoll.ops as a function of its inputs, with its declared gradient."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ..collectives import Shape
from ..ops import OPERATORS, infer_shape
from ..ops.attributes import ring
from ..ops.declarations import Arguments, Operator
from .collective import Apply


class OperatorCall:
    """An operator with its attributes."""

    def __init__(self, operator: Operator, arguments: Arguments) -> None:
        self.operator, self.name, self.is_local = operator, operator.name, operator.is_local
        self.outputs = len(operator.outputs)
        self.attributes = {name: arguments.get(name, x) for name, x in operator.defaults.items()}
        ring_id = self.attributes.get("ring_id")
        self.comm = ring(self.name, ring_id) if "ring_id" in self.attributes else None

    @property
    def lacks_gradient(self) -> str | None:
        """Why the call has no gradient, if it has none."""
        if self.operator.gradient(self.attributes) is not None:
            return None
        return f"{self.name} has no gradient with these attributes"

    @property
    def is_linear(self) -> bool:
        """Whether the call on a tangent gives the result's tangent."""
        gradient = self.operator.gradient(self.attributes)
        return gradient is not None and not set(gradient.saved) & set(self.operator.outputs)

    @property
    def reads_input(self) -> bool:
        return self._is_this_rank("root")

    @property
    def has_result(self) -> bool:
        return self._is_this_rank("root_id")

    def run(self, inputs: Sequence[Any], like: Any) -> Any:
        """The plain call. A rank without an input gets its result in the type of `like`."""
        if self.reads_input:
            return self.operator.function(*inputs, **self.attributes)
        unless_given = {"like": like} if self.attributes["like"] is None else {}
        return self.operator.function(None, **self.attributes | unless_given)

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shape of each output, on the ranks that have them. -1 is an unknown length."""
        result = infer_shape(self.name, *shapes, **self.attributes)
        return list(result) if self.outputs > 1 else [result]

    def saved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """What `pull_back` needs of the forward call."""
        gradient, operator = self.operator.gradient(self.attributes), self.operator
        values = dict(zip(operator.inputs + operator.outputs, (*inputs, *outputs), strict=True))
        return [] if gradient is None else [values[name] for name in gradient.saved]

    def pull_back(
        self, grads: Sequence[Any], shape: Shape, saved: Sequence[Any], apply: Apply
    ) -> Any:
        """The gradient of the first input, from those of the outputs. An unused one has None."""
        gradient = self.operator.gradient(self.attributes)
        assert gradient is not None
        by_output = dict(zip(self.operator.outputs, grads, strict=True))
        grad = by_output.pop(gradient.output)
        if any(other is not None for other in by_output.values()):
            raise RuntimeError(
                f"{gradient.operator} carries only the gradient of {gradient.output}; "
                "detach the operator's other output"
            )
        if grad is None:
            return None
        forward = self.attributes | dict(zip(gradient.saved, saved, strict=True))
        adjoint, arguments = OPERATORS[gradient.operator], gradient.arguments(forward, grad)
        return apply(OperatorCall(adjoint, arguments), *map(arguments.get, adjoint.inputs))

    def _is_this_rank(self, root: str) -> bool:
        """True too for an operator without that attribute."""
        if self.comm is None or root not in self.attributes:
            return True
        return bool(self.attributes[root] == self.comm.rank)


def differentiable(name: str, call: Callable[..., Any], module: str) -> Callable[..., Any]:
    """Operator `name` as a function of `module`, made by `call(operator, args, kwargs)`."""
    operator = OPERATORS[name]

    @wraps(operator.function)
    def function(*args: Any, **kwargs: Any) -> Any:
        return call(operator, args, kwargs)

    function.__module__ = module
    return function
