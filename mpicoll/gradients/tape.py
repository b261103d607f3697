"""Putting a call on the tape of every rank, in a framework that records calls as they run.

A rank that left a call off its tape would skip a collective in the backward pass. So before each
call the ranks tell each other what they need, and which earlier call this one is a derivative of.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..collectives import Collective, Shape
from ..communicator import Communicator
from ..errors import MismatchError, name_ranks
from ..ops.declarations import Operator
from .collective import CollectiveCall
from .operator import OperatorCall

AnyCall = CollectiveCall | OperatorCall

_calls_made: WeakKeyDictionary[Communicator, int] = WeakKeyDictionary()


class Needs(NamedTuple):
    """What the framework wants of a call, besides its result."""

    gradient: bool = False
    tangent: bool = False
    transforms: int = 0
    """How many function transforms have wrapped the input."""


class Tape(ABC):
    """A framework's autograd.

    A call's `origin` is 0 if the program made it, n if it carries the gradient of the ring's n-th
    call, and -n if it carries that call's tangent.
    """

    tensor_name: str

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def needs(self, inputs: Sequence[Any]) -> Needs: ...

    @abstractmethod
    def detached(self, tensor: Any) -> Any: ...

    @abstractmethod
    def empty(self, like: Any) -> Any:
        """A tensor without elements: as `like`, or on the host if that is None."""

    @abstractmethod
    def anchor(self, lacking: Needs) -> Any:
        """A tensor that has the needs which this rank's input lacks. Raises if there is none."""

    @abstractmethod
    def record(self, call: AnyCall, inputs: Sequence[Any], anchor: Any, origin: int) -> Any:
        """Make the call as a node of the graph, which also depends on `anchor` unless None."""

    def call(self, collective: Collective, x: Any, comm: Communicator, **options: Any) -> Any:
        """A collective, from a user's arguments."""
        try:
            if not (self.is_tensor(x) or (x is None and collective.from_root)):
                raise TypeError(f"x must be a {self.tensor_name}, got {type(x).__name__}")
            call = CollectiveCall.checked(collective, comm, **options)
        except (TypeError, ValueError) as error:
            comm.reject(collective.name, error)
        return self.apply(call, x)

    def operate(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator, from a user's arguments."""
        arguments = dict(zip(operator.parameters, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs) or arguments.keys() - operator.parameters:
            operator.bind(*args, **kwargs)  # It raises, and says what the operator takes.
        if arguments.get("out") is not None or not arguments.get("use_calc_stream", True):
            raise ValueError(
                f"{operator.name}: autograd cannot follow out= or use_calc_stream=False; "
                f"mpicoll.ops.{operator.name} takes them"
            )
        return self.apply(OperatorCall(operator, arguments), *map(arguments.get, operator.inputs))

    def apply(self, call: AnyCall, *inputs: Any, origin: int = 0) -> Any:
        """Make the call, on the tape if any rank needs that."""
        mine = self.needs(inputs)
        anyones = agree(call, mine, origin)
        if not any(anyones):
            return self.run(call, inputs)
        if not origin and (anyones.gradient or anyones.tangent):
            require_gradient(call)
        anchor = None
        if anyones != mine:
            assert call.comm is not None
            try:
                lacking = Needs(anyones.gradient > mine.gradient, anyones.tangent > mine.tangent)
                anchor = self.anchor(lacking)
            except ValueError as error:
                call.comm.reject(call.name, error)
        return self.record(call, inputs, anchor, origin)

    def run(self, call: AnyCall, inputs: Sequence[Any]) -> Any:
        """Make the call off the tape. Where it has no result, an empty tensor stands for that."""
        inputs = [self.detached(each) if self.is_tensor(each) else each for each in inputs]
        x = inputs[0]
        result = call.run(inputs, self.empty(None) if x is None else x)
        return self.empty(x) if result is None else result

    def pull_back(
        self, call: AnyCall, number: int, grads: Sequence[Any], shape: Shape, saved: Sequence[Any]
    ) -> Any:
        """The gradient of the first input, of `shape`, of the ring's call `number`."""
        require_gradient(call)
        grad = call.pull_back(grads, shape, saved, partial(self.apply, origin=number))
        if grad is None or tuple(grad.shape) == shape:
            return grad
        if prod(grad.shape) == prod(shape):
            return grad.reshape(shape)
        # One of the two is empty: the input was not used. The sum keeps the call on the tape.
        return grad.sum().expand(shape)

    def set_apart(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """What is not a tensor, and the tensors, each with None in the other's places."""
        tensors = [value if self.is_tensor(value) else None for value in values]
        return [None if self.is_tensor(value) else value for value in values], tensors

    @staticmethod
    def put_together(others: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        return [other if x is None else x for other, x in zip(others, tensors, strict=True)]


def number_of(call: AnyCall) -> int:
    """The number of the call that has just been made: the same on all ranks, and never 0."""
    return 1 if call.comm is None else _calls_made.get(call.comm, 1)


def require_gradient(call: AnyCall) -> None:
    if (reason := call.lacks_gradient) is not None:
        raise ValueError(f"{reason}; pass a detached tensor, or take no further derivative")


def agree(call: AnyCall, mine: Needs, origin: int) -> Needs:
    """What any rank needs. Raises on all ranks if they cannot make the call together."""
    comm = call.comm
    if call.is_local or comm is None:
        return mine
    told = np.array([(*mine, origin)], np.int64)
    heard = comm.allgather(told)
    _calls_made[comm] = _calls_made.get(comm, 1) + 1
    if heard.tobytes() == told.tobytes() * comm.size:
        return mine
    gradient, tangent, transforms, origins = heard.T
    if np.ptp(origins):
        doing = "; ".join(
            f"{name_ranks(np.flatnonzero(origins == each).tolist(), comm.hosts)}: {_role(each)}"
            for each in np.unique(origins)
        )
        raise MismatchError(
            f"{call.name}: the ranks differ in what they differentiate. Each must use the result "
            f"of every call in what it differentiates, and in the same order. {doing}"
        )
    depends = transforms if np.ptp(transforms) else gradient * transforms
    if np.ptp(depends):
        who = name_ranks(np.flatnonzero(depends < depends.max()).tolist(), comm.hosts)
        raise MismatchError(
            f"{call.name}: under a function transform, x must depend on the function's arguments "
            f"on all ranks or on none, and it does not on {who}; add 0 * argument.sum() there"
        )
    return Needs(bool(gradient.any()), bool(tangent.any()), mine.transforms)


def _role(origin: int) -> str:
    if not origin:
        return "a new call"
    return f"the {'gradient' if origin > 0 else 'tangent'} of call {abs(origin)}"
