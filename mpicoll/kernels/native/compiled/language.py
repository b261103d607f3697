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

from ...routing import Words
from ..target import ENTRY_PREFIX

F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R", bound=ctypes.Structure)

I64, POINTER = ir.IntType(64), types.CPointer(types.int64)
# With these nothing can raise or allocate, so the code needs no Numba at run time.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_NOWHERE = 1
"""Numba wants an address for each symbol, though only the linked code ever runs."""

entries: list[str] = []
"""The symbols of the functions that Python calls."""
functions: dict[str, tuple[Callable[..., Any], Any]] = {}
"""By symbol, each function and its signature. None is compiled before `translate`."""
_primitives: list[tuple[str, int, Callable[..., Any]]] = []


def compiled(function: F) -> F:
    """Have `function` compiled for the types that it is annotated with.

    Callers see only its symbol. Numba would compile it again into each of them, one after another.
    """
    hints = inspect.get_annotations(function)
    signature = _numba_type(hints.pop("return"))(*map(_numba_type, hints.values()))
    symbol = f"mpicoll_{len(functions)}_{function.__name__}"
    functions[symbol] = function, signature
    llvm.add_symbol(symbol, _NOWHERE)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result, *parameters = map(context.get_value_type, (signature.return_type, *signature.args))
        kind = ir.FunctionType(result, parameters)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), arguments)

    def typer(*_: Any) -> Any:
        return signature, emit

    names = ("typing_context", *hints)
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(typer)["__signature__"] = inspect.Signature(parameters)
    typer.__name__ = function.__name__
    return cast(F, intrinsic(typer))


def entry(function: Callable[[int, int, int], int]) -> None:
    """Have `function(self, arguments, count)` compiled as a METH_FASTCALL function of Python's."""
    entries.append(symbol := ENTRY_PREFIX + function.__name__)
    assert symbol not in functions, f"two entries are named {function.__name__}"
    functions[symbol] = function, types.int64(types.int64, types.int64, types.int64)


def translate(symbol: str) -> tuple[str, str]:
    """One function as LLVM's assembly, and its name there."""
    function, signature = functions[symbol]
    made = numba.cfunc(signature, **_OPTIONS)(function)
    # Numba keeps the function apart from its wrapper for C, which would double each call.
    return made.inspect_llvm().replace("noinline", "alwaysinline"), made.native_name


def external(name: str, arity: int) -> Callable[..., int]:
    """A function of libc or Python whose arguments and result are pointers or words."""
    return types.ExternalFunction(name, types.int64(*[types.int64] * arity))


def primitive(emit: Callable[..., Any]) -> Callable[..., int]:
    """A function of words whose instructions `emit(builder, *words)` writes."""
    name, arity = f"mpicoll_{emit.__name__}", len(inspect.signature(emit).parameters) - 1
    _primitives.append((name, arity, emit))
    llvm.add_symbol(name, _NOWHERE)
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
    return words_on_stack(len(record._fields_))


def words_on_stack(count: int) -> Callable[[], int]:
    words = ir.ArrayType(I64, count)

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
    return {int: types.int64, bool: types.boolean, None: types.void, Words: POINTER}[hint]
