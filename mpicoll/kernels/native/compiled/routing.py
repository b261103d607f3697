"""The functions of `kernels.routing`, compiled. Their sequences of words become pointers."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

from numba import types
from numba.extending import intrinsic

from ... import routing
from .language import POINTER, compiled, primitive, view_as
from .machine import Builder


@primitive
def times(b: Builder, left: Any, right: Any) -> Any:
    """Numba's own product promises LLVM that it does not overflow."""
    return b.mul(left, right)


_shared: dict[str, Any] = {"times": times}


def shared(function: Callable[..., Any]) -> Callable[..., int]:
    """Compile a function that Python runs too. It may call those that were shared before it."""
    copy = FunctionType(function.__code__, function.__globals__ | _shared)
    copy.__annotations__ = function.__annotations__
    _shared[function.__name__] = compiled(copy)
    return cast(Callable[..., int], _shared[function.__name__])


def _words_at(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(POINTER))

    return POINTER(types.int64), emit


words_at = cast(Callable[[int], routing.Words], intrinsic(_words_at))
as_routing = view_as(routing.Routing)

mix = shared(routing.mix)
shared(routing._bounded)
options_key = shared(routing.options_key)
call_key = shared(routing.call_key)
sign = shared(routing.sign)
tell = shared(routing.tell)
measure = shared(routing.measure)
route = shared(routing.route)
runs_in_place = shared(routing.runs_in_place)
size_class = shared(routing.size_class)
