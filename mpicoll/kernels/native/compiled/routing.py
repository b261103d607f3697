"""The functions of `kernels.routing`, compiled. Their sequences of words become pointers."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

import numba
from numba import types
from numba.extending import intrinsic

from ... import routing
from .language import _OPTIONS, _numba_type, primitive, view_as
from .machine import Builder

_POINTER = types.CPointer(types.int64)


@primitive
def times(b: Builder, left: Any, right: Any) -> Any:
    """Numba's own product promises LLVM that it does not overflow."""
    return b.mul(left, right)


_shared: dict[str, Any] = {"times": times}


def shared(function: Callable[..., Any]) -> Callable[..., int]:
    """Compile a function that Python runs too. It may call those that were shared before it."""
    hints = inspect.get_annotations(function).values()
    *arguments, result = (_POINTER if h == routing.Words else _numba_type(h) for h in hints)
    jit = numba.njit(result(*arguments), no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    _shared[function.__name__] = jit(
        FunctionType(function.__code__, function.__globals__ | _shared)
    )
    return cast(Callable[..., int], _shared[function.__name__])


def _words_at(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(_POINTER))

    return _POINTER(types.int64), emit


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
