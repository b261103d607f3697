"""Copying between strided device arrays with nothing but the runtime's plain copies."""

from itertools import product
from math import gcd, prod

import numpy as np

from .array import DeviceArray
from .binding import Binding

FEW_CALLS = 32
_LONGEST_STEP = (1 << 31) - 1


def as_words(*arrays: DeviceArray) -> list[DeviceArray]:
    """The same bytes with a last axis of integers, which any library copies unchanged."""
    itemsize = arrays[0].itemsize
    word = gcd(8, itemsize, *(n for array in arrays for n in (array.address, *array.strides)))
    dtype = np.dtype(f"i{word}")
    return [
        array.at(0, (*array.shape, itemsize // word), dtype, (*array.strides, word))
        for array in arrays
    ]


def in_memory_order(target: DeviceArray, values: np.ndarray) -> tuple[DeviceArray, np.ndarray]:
    """Both with their axes turned and sorted so that `target` runs forwards through memory."""
    if target.is_dense:
        return target, values
    turned = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in target.strides)
    axes = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    return target[turned].transpose(*axes), values[turned].transpose(axes)


def copy_in_runs(
    binding: Binding, target: DeviceArray, source: DeviceArray, stream: int, most_calls: int
) -> bool:
    """Queue a copy of each run that is contiguous in both. False if that takes too many calls."""
    axes = [
        axis
        for axis in zip(target.strides, source.strides, target.shape, strict=True)
        if axis[2] > 1
    ]
    run = target.itemsize
    while joined := next((axis for axis in axes if axis[0] == axis[1] == run), None):
        axes.remove(joined)
        run *= joined[2]
    spaced = [axis for axis in axes if run <= min(axis[:2]) and max(axis[:2]) <= _LONGEST_STEP]
    rows = max(spaced, key=lambda axis: axis[2]) if spaced and binding.copy_rows else None
    if rows is not None:
        axes.remove(rows)
    if prod(length for *_, length in axes) > max(most_calls, FEW_CALLS):
        return False
    for index in product(*(range(length) for *_, length in axes)):
        there, here = target.address, source.address
        for i, (target_step, source_step, _) in zip(index, axes, strict=True):
            there, here = there + i * target_step, here + i * source_step
        if rows is None:
            binding.copy(there, here, run, binding.on_device, stream)
        else:
            binding.copy_rows(
                there, rows[0], here, rows[1], run, rows[2], binding.on_device, stream
            )
    return True
