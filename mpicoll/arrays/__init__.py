"""Whatever the caller passes as an array, as a checked view and the way back to its type."""

import array
from collections.abc import Callable
from inspect import getattr_static
from typing import Any, NamedTuple

import numpy as np

from .. import dtypes
from .frameworks import Framework, framework_of, known
from .memory import HOST, Memory

CPU = "cpu"
ARRAY, NUMPY_SCALAR, PYTHON_SCALAR = range(3)
_DLPACK_HOST_TYPES = 1, 3, 11
"""Ordinary memory, and that pinned by CUDA and by ROCm."""


class Operand(NamedTuple):
    """An array argument."""

    data: Any
    """The caller's own memory: a NumPy array on the host, else an array of `memory`."""
    device: str = CPU
    wrap: Callable[[Any], Any] | None = None
    """Turns a new result into the caller's type, where that is not NumPy's."""
    form: int = ARRAY
    writable: bool = True
    memory: Memory = HOST
    """Makes and copies arrays beside this one."""
    arithmetic: type | None = None
    """The argument's class, if that adds and multiplies in a way of its own."""
    unit: str | None = None


class Adapter(NamedTuple):
    """How compiled code takes arguments of one type."""

    view: Callable[[Any], np.ndarray]
    wrap: Callable[[np.ndarray], Any] | None = None
    will_write: Callable[[Any], object] | None = None
    """Called once it has been written as `out`, which without this it cannot be."""
    form: int = ARRAY


def _view_buffer(value: Any) -> np.ndarray:
    return np.asarray(memoryview(value))


adapters: dict[type, Adapter] = {
    # A buffer can be `out`, but need not be told that it has been written.
    **dict.fromkeys((bytes, bytearray, memoryview, array.array), Adapter(_view_buffer, None, id)),
    **dict.fromkeys((bool, int, float, complex), Adapter(np.asarray, form=PYTHON_SCALAR)),
    **{dtype.type: Adapter(np.asarray, form=NUMPY_SCALAR) for dtype in dtypes.REDUCIBLE},
}
"""Frameworks' types are added as they are seen."""
prompt_adapters = dict(adapters)
"""Those whose `view` never waits, as it does for values that are still being computed."""
accelerators: dict[type[Framework], Callable[[Any], None]] = {}
"""Each gives a framework compiled methods. They come from the native runtime, once it loads."""


device_adopters: list[Callable[[Any], Operand | None]] = []
"""Tried in turn. They come from the registry of backends, which knows the devices."""
plug_in_memories: dict[str, Memory] = {}
"""By device type, the memories of the loaded plug-ins that bring arrays of their own."""


def is_on_device(value: Any) -> bool:
    """Whether `value` is an array that the host cannot read."""
    if value is None or isinstance(value, np.ndarray):
        return False
    if (framework := framework_of(value)) is not None:
        return not framework.on_host(value)
    if any(memory.owns(value) for memory in plug_in_memories.values()):
        return True
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_TYPES
    return hasattr(value, "__cuda_array_interface__")


def adopt(value: Any, role: str = "x") -> Operand:
    """View `value`, the argument called `role`."""
    if (framework := known.get(type(value))) is not None and framework.on_host(value):
        return _adopt_tensor(value, framework)  # First, as lists of them are long.
    operand = Operand(value) if type(value) is np.ndarray else _adopt_other(value, role)
    dtypes.check_movable(operand.data.dtype)
    return operand


def adopt_out(value: Any, operand: Operand | None = None) -> Operand:
    """View `value` as the place for a result, unless `operand` is that view already."""
    operand = operand or adopt(value, "out")
    if not operand.writable:
        raise TypeError(
            f"out is an immutable {type(value).__name__}; leave out= away and use the result"
        )
    if not operand.data.flags.writeable:
        raise ValueError("out is read-only")
    if operand.wrap is not None and (framework := framework_of(value)) is not None:
        framework.will_write(value)
    return operand


def present(result: Any, like: Operand | None, form: int) -> Any:
    """A new `result` in the type of `like`; a scalar where the input had a scalar `form`."""
    if like is not None and like.wrap is not None:
        return like.wrap(result)
    if form == ARRAY or result.ndim:
        return result
    return result.item() if form == PYTHON_SCALAR else result[()]


def as_bytes(x: np.ndarray) -> np.ndarray:
    """The bytes of a C-contiguous array, without a copy."""
    return x.reshape(-1).view(np.uint8) if x.nbytes else np.empty(0, np.uint8)


def check_arithmetic(operand: Operand | None, role: str) -> None:
    """Refuse to reduce the bare numbers of an array with units, labels or the like."""
    if operand is not None and operand.arithmetic is not None:
        raise TypeError(
            f"{role} is a {operand.arithmetic.__name__}, whose class gives arithmetic its own "
            "meaning, such as units or labels, that a reduction would ignore. Bring all ranks' to "
            f"one unit or order and pass the numbers, as np.asarray({role}) gives them; or use "
            "allreduce_object, which adds as the class does"
        )


def _adopt_tensor(value: Any, framework: Framework) -> Operand:
    if type(value) not in adapters or (accelerators and not framework.is_accelerated):
        if accelerators:
            accelerators.get(type(framework), id)(framework)
            framework.is_accelerated = True
        will_write = framework.will_write if framework.mutable else None
        adapters[type(value)] = Adapter(framework.view, framework.wrap, will_write)
        if not framework.may_be_pending(type(value)):
            prompt_adapters[type(value)] = adapters[type(value)]
    return Operand(framework.view(value), CPU, framework.wrap, ARRAY, framework.mutable)


def _with_meaning(value: Any, operand: Operand) -> Operand:
    kind, plain = type(value), np.ndarray
    if getattr(kind, "__array_ufunc__", None) in (None, plain.__array_ufunc__) and not (
        isinstance(value, plain) and kind.__add__ is not plain.__add__
    ):
        return operand
    # Statically, or a column or label of that name would pass for one.
    name = next((n for n in ("unit", "units") if getattr_static(value, n, None) is not None), None)
    return operand._replace(arithmetic=kind, unit=name and str(getattr(value, name)))


def _adopt_other(value: Any, role: str) -> Operand:
    if (framework := framework_of(value)) is not None and framework.on_host(value):
        return _adopt_tensor(value, framework)
    if isinstance(value, np.generic):
        return Operand(np.asarray(value), form=NUMPY_SCALAR, writable=False)
    if isinstance(value, int | float | complex):
        return Operand(np.asarray(value), form=PYTHON_SCALAR, writable=False)
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{role} is a masked array, whose mask would be lost; pass .filled()")
        return _with_meaning(value, Operand(np.asarray(value)))
    if isinstance(value, list | tuple):
        raise TypeError(
            f"{role} is a {type(value).__name__}, not an array; use allreduce_many for several "
            "arrays, the *_object calls for Python objects, or np.asarray"
        )
    if framework is not None or is_on_device(value):
        for adopter in device_adopters:
            if (operand := adopter(value)) is not None:
                return operand
    if hasattr(value, "__dlpack__"):
        return _with_meaning(value, Operand(np.from_dlpack(value)))
    if hasattr(value, "__array_interface__"):
        return _with_meaning(value, Operand(np.asarray(value)))
    if hasattr(value, "__array__"):
        # It may hand out a copy, so a result written there could be lost.
        return _with_meaning(value, Operand(np.asarray(value), writable=False))
    try:
        return Operand(_view_buffer(value))
    except TypeError:
        raise TypeError(
            f"{role} must be an array or a number, got {type(value).__name__}; "
            "the *_object calls take any Python object"
        ) from None
