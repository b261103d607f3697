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


_namespace = vars(routing) | {"times": times}


def _compiled(function: Callable[..., Any]) -> Callable[..., int]:
    hints = inspect.get_annotations(function).values()
    *arguments, result = (_POINTER if h == routing.Words else _numba_type(h) for h in hints)
    jit = numba.njit(result(*arguments), no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    _namespace[function.__name__] = made = jit(FunctionType(function.__code__, _namespace))
    return cast(Callable[..., int], made)


def _words_at(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(_POINTER))

    return _POINTER(types.int64), emit


words_at = cast(Callable[[int], routing.Words], intrinsic(_words_at))
as_routing = view_as(routing.Routing)

mix = _compiled(routing.mix)
options_key = _compiled(routing.options_key)
call_key = _compiled(routing.call_key)
sign = _compiled(routing.sign)
tell = _compiled(routing.tell)
measure = _compiled(routing.measure)
route = _compiled(routing.route)
runs_in_place = _compiled(routing.runs_in_place)
size_class = _compiled(routing.size_class)
