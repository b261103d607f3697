"""The record that declares an operator, and the questions that are answered from it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar

from ..collectives import UNKNOWN, Collective, Shape, as_rank
from ..communicator import by_id
from . import attributes

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = Mapping[str, Any]
"""A call's arguments by name, defaults included."""
ShapeRule = Callable[[Arguments], Any]
"""Gives the result's shape, from arguments that hold a shape in place of each input."""

_NOT_ATTRIBUTES = ("out", "like", "cond")
_NOT_INHERITED = ("use_calc_stream", "out", "like")


@dataclass(frozen=True)
class Gradient:
    """The call that gives the gradient of an operator's first input from that of one output."""

    operator: str
    receives: str = "x"
    """The parameter of the gradient operator that takes the output's gradient."""
    saved: tuple[str, ...] = ()
    """The inputs and outputs that it takes too, under their own names."""
    output: str = "out"
    """The output that is differentiable."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Its attributes that the forward operator has under another name."""

    def arguments(self, forward: Arguments, grad: Any) -> dict[str, Any]:
        """Its keyword arguments. `forward` has the forward call's attributes and all `saved`."""
        target = OPERATORS[self.operator]
        shared = (name for name in target.defaults if name in forward)
        return {
            **{name: forward[name] for name in shared if name not in _NOT_INHERITED},
            **{name: forward[theirs] for name, theirs in self.renamed.items()},
            **{name: forward[name] for name in self.saved},
            self.receives: grad,
        }


GradientRule = Gradient | Callable[[Arguments], Gradient | None] | None


@dataclass(eq=False)
class Operator:
    """One operator: its function, inputs, attributes, shape rule and gradient."""

    function: Callable[..., Any]
    shape: ShapeRule
    _gradient: GradientRule
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_local: bool
    """Whether it runs without the other ranks."""

    def __post_init__(self) -> None:
        self.name = self.function.__name__
        self.signature = inspect.signature(self.function)
        self.parameters = tuple(self.signature.parameters)
        self.defaults = {
            name: parameter.default
            for name, parameter in self.signature.parameters.items()
            if name not in self.inputs
        }
        """Each parameter that is not an input, with its default."""

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A call's arguments by name, defaults included. Inputs may be left out."""
        try:
            return {**self.defaults, **self.signature.bind_partial(*args, **kwargs).arguments}
        except TypeError as error:
            known = ", ".join(name for name in self.defaults if name not in _NOT_ATTRIBUTES)
            raise TypeError(f"{self.name}: {error}; its attributes are {known or 'none'}") from None

    def gradient(self, arguments: Arguments) -> Gradient | None:
        """The gradient of a call with `arguments`, if it has one."""
        return self._gradient(arguments) if callable(self._gradient) else self._gradient


OPERATORS: dict[str, Operator] = {}
"""Every operator, by name."""


def declare(
    shape: ShapeRule,
    gradient: GradientRule = None,
    inputs: tuple[str, ...] = ("x",),
    outputs: tuple[str, ...] = ("out",),
    is_local: bool = False,
) -> Callable[[Function], Function]:
    """Record a function as an operator. It is not wrapped, so calls cost nothing more."""

    def record(function: Function) -> Function:
        OPERATORS[function.__name__] = Operator(
            function, shape, gradient, inputs, outputs, is_local
        )
        return function

    return record


def gradient_of(name: str, **attrs: Any) -> str | None:
    """The name of the operator that gives the gradient of operator `name`, or None."""
    operator = _find(name)
    gradient = operator.gradient(operator.bind(**attrs))
    return None if gradient is None else gradient.operator


def infer_shape(name: str, shape: Any = None, *shapes: Any, **attrs: Any) -> Any:
    """The shape that operator `name` gives, from the shapes of its inputs. Needs no MPI.

    -1 stands for an unknown length, in and out. `nranks` defaults to the size of the ring if
    that is open, and is unknown if not. Two outputs give a pair of shapes, and none gives None.
    """
    operator = _find(name)
    given = (shape, *shapes) if shape is not None and operator.inputs else shapes
    if len(given) > len(operator.inputs):
        takes = ", ".join(operator.inputs) or "no input"
        raise TypeError(f"{name} takes {takes}; got {len(given)} shapes")
    arguments = operator.bind(*given, **attrs)
    if not operator.inputs and "out_shape" in arguments and arguments["out_shape"] is None:
        arguments["out_shape"] = shape
    try:
        for role in operator.inputs:
            if (each := arguments.get(role)) is not None:
                each = attributes.as_shape(f"the shape of {role}", each)
            arguments[role] = each
        arguments["nranks"] = _checked_size(arguments)
        return operator.shape(arguments)
    except (TypeError, ValueError) as error:
        raise attributes.naming(name, error) from None


def shape_of(arguments: Arguments, role: str = "x") -> Shape:
    """For shape rules: the shape of an input that they cannot do without."""
    shape: Shape | None = arguments[role]
    if shape is None:
        raise TypeError(f"the shape of {role} is needed")
    return shape


def as_collective(collective: Collective, axis: int = 0) -> ShapeRule:
    """The shape rule of an operator that shapes its result as `collective` does."""

    def rule(arguments: Arguments) -> Shape:
        shape, size = shape_of(arguments), arguments["nranks"]
        result = list(collective.result_shape(shape, size or 1, axis))
        if size is None and collective.takes_axis and result[axis]:
            result[axis] = UNKNOWN
        return tuple(result)

    return rule


def _find(name: str) -> Operator:
    if not isinstance(name, str):
        raise TypeError(f"an operator's name must be a string, got {name!r}")
    if name not in OPERATORS:
        close = get_close_matches(name.lower(), OPERATORS) or OPERATORS
        raise ValueError(f"unknown operator {name!r}; expected one of {', '.join(close)}")
    return OPERATORS[name]


def _checked_size(arguments: Arguments) -> int | None:
    """The ring's size if that is known, after checking the attributes that name its ranks."""
    ring_id = attributes.at_least("ring_id", arguments.get("ring_id") or 0, 0)
    size = arguments.get("nranks")
    if size is not None:
        size = attributes.at_least("nranks", size, 1)
    elif ring_id in by_id:
        size = by_id[ring_id].size
    for name in ("rank", "root", "root_id", "peer"):
        if (value := arguments.get(name)) is None:
            continue
        if size is None:
            attributes.at_least(name, value, 0)
        else:
            as_rank(name, value, size)
    return size
