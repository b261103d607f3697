"""How annotated Python becomes machine code: typed functions, primitives and records."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R", bound=ctypes.Structure)

I64 = ir.IntType(64)
# With these nothing can raise or allocate, so the code needs no Numba at run time.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

entries: dict[str, Any] = {}
"""The functions that Python calls."""
_primitives: list[tuple[str, int, Callable[..., Any]]] = []


def compiled(function: F) -> F:
    """Compile `function` once, for the types that it is annotated with."""
    hints = inspect.get_annotations(function)
    signature = _numba_type(hints.pop("return"))(*map(_numba_type, hints.values()))
    jit = numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(F, jit(function))


def entry(function: Callable[[int, int, int], int]) -> None:
    """Compile `function(self, arguments, count)` as a METH_FASTCALL function of Python's."""
    signature = types.int64(types.int64, types.int64, types.int64)
    entries[function.__name__] = numba.cfunc(signature, **_OPTIONS)(function)


def external(name: str, arity: int) -> Callable[..., int]:
    """A function of libc or Python whose arguments and result are pointers or words."""
    return types.ExternalFunction(name, types.int64(*[types.int64] * arity))


def primitive(emit: Callable[..., Any]) -> Callable[..., int]:
    """A function of words whose instructions `emit(builder, *words)` writes."""
    name, arity = f"mpicoll_{emit.__name__}", len(inspect.signature(emit).parameters) - 1
    _primitives.append((name, arity, emit))
    # Numba wants an address for it, though only the linked code ever runs.
    llvm.add_symbol(name, 1)
    return external(name, arity)


def define(module: ir.Module, name: str, arity: int, emit: Callable[..., Any]) -> None:
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    builder = ir.IRBuilder(function.append_basic_block())
    result = emit(builder, *function.args)
    builder.ret(I64(0) if result is None else result)


def define_primitives(module: ir.Module) -> None:
    for each in _primitives:
        define(module, *each)


def view_as(record: type[R]) -> Callable[[int], R]:
    """A function from an address to the record there."""
    kind = _numba_type(record)

    def typer(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return cast(Callable[[int], R], intrinsic(typer))


def on_stack(record: type[ctypes.Structure]) -> Callable[[], int]:
    """A function that gives the address of a zeroed record in its caller's stack frame."""
    words = ir.ArrayType(I64, len(record._fields_))

    def typer(typing_context: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.ptrtoint(cgutils.alloca_once(builder, words, zfill=True), I64)

        return types.int64(), emit

    return cast(Callable[[], int], intrinsic(typer))


def _address_of(typing_context: Any, record: Any) -> Any:
    return types.int64(record), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


address_of = cast(Callable[[ctypes.Structure], int], intrinsic(_address_of))


def _numba_type(hint: Any) -> Any:
    if hasattr(hint, "_fields_"):
        return numba.from_dtype(np.dtype([(name, "i8") for name, _ in hint._fields_], align=True))
    return {int: types.int64, bool: types.boolean, None: types.void}[hint]
