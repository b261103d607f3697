"""The work that operators do on a rank's own arrays, whatever their framework and device."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from .. import arrays, dtypes
from ..arrays import Operand
from ..arrays.memory import HOST, Memory
from ..collectives import Shape
from ..dispatch.work import Work
from ..dtypes import DType

_INT64 = np.dtype(np.int64)


def adopt(value: Any, role: str = "x") -> Operand:
    """View an input, which may be a Work."""
    return arrays.adopt(value.wait() if isinstance(value, Work) else value, role)


def adopt_out(out: Any, shape: Shape | None, dtype: DType | None) -> Operand:
    """View `out` as the place for a result of `shape` and `dtype`, where those are known."""
    target = arrays.adopt_out(out)
    if dtype is not None and dtypes.native(target.data.dtype) != dtypes.native(dtype):
        raise TypeError(f"out has dtype {target.data.dtype}, but the result has dtype {dtype}")
    if shape is not None and target.data.shape != shape:
        raise ValueError(f"out has shape {target.data.shape}, but the result has shape {shape}")
    return target


def copied(x: Any, out: Any, part: Callable[[Any], Any] = lambda whole: whole) -> Any:
    """`part(x)`, as a new result or in `out`."""
    if out is None and type(x) is np.ndarray and x.dtype.isnative:
        return part(x).copy()
    data = part((source := adopt(x)).data)
    if out is None:
        return arrays.present(contiguous_copy(source.memory, data), source, source.form)
    target = adopt_out(out, data.shape, data.dtype)
    if target.device != source.device:
        raise ValueError(f"out is on {target.device}, but x is on {source.device}")
    target.memory.copy(target.data, data)
    return out


def flat(operand: Operand) -> Any:
    """Its elements in row-major order: a view if they lie so, and a copy if not."""
    data = operand.data
    return (data if data.flags.c_contiguous else contiguous_copy(operand.memory, data)).reshape(-1)


def copy_into_flat(memory: Memory, array: Any, start: int, run: Any) -> None:
    """Write `run` to `array`, of any strides, from place `start` of its row-major order on."""
    row = prod(array.shape[1:])
    while run.size:
        index, offset = divmod(start, row)
        if offset or run.size < row:
            count = min(run.size, row - offset)
            copy_into_flat(memory, array[index], offset, run[:count])
        else:
            count = run.size - run.size % row
            rows = array[index : index + count // row]
            memory.copy(rows, run[:count].reshape(rows.shape))
        start, run = start + count, run[count:]


def on_host(operand: Operand) -> np.ndarray:
    """Its values, to be read."""
    return operand.memory.to_host(operand.data)


def from_host(result: np.ndarray, like: Operand) -> Any:
    """A new `result` in the type of `like` and on its device."""
    return arrays.present(placed(result, like.memory), like, arrays.ARRAY)


def integers(value: Any, role: str) -> np.ndarray:
    """An input of ids, labels or counts, from any array or list, as int64 on the host."""
    if type(value) is np.ndarray and value.dtype is _INT64 and value.flags.c_contiguous:
        return value
    value = value.wait() if isinstance(value, Work) else value
    if isinstance(value, list | tuple):
        array = np.array(value)
        array = array if array.size else array.astype(np.int64)
    else:
        array = on_host(adopt(value, role))
    if array.dtype.kind not in "iu":
        raise TypeError(f"{role} must hold integers, got {array.dtype}")
    if array.dtype.itemsize == 8 and array.dtype.kind == "u" and array.max(initial=0) >> 63:
        raise ValueError(f"{role} holds {array.max()}, which is beyond int64")
    return array.astype(np.int64, order="C", copy=False)


def floats(operand: Operand, role: str, allowed: tuple[DType, ...] = dtypes.FLOATS) -> DType:
    """The dtype of an input that must be floating point."""
    dtype = dtypes.native(operand.data.dtype)
    if dtype not in allowed:
        raise TypeError(f"{role} must be one of {', '.join(map(str, allowed))}; got {dtype}")
    return dtype


def contiguous_copy(memory: Memory, data: Any) -> Any:
    """`data` in a new array of this machine's byte order."""
    result = memory.empty(data.shape, dtypes.native(data.dtype))
    memory.copy(result, data)
    return result


def placed(new: np.ndarray, memory: Memory) -> Any:
    """A `new` host array, or its copy in `memory`."""
    return new if memory is HOST else memory.from_host(new)
