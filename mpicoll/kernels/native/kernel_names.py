"""Which compiled loop does each reduction. Dtypes whose bits behave alike share one."""

from typing import NamedTuple

import numpy as np

from ... import dtypes
from ...dtypes import DType

COMPLEX_PRODUCT = "cprod"
CONVERT = "convert"
LOCATE = "locate"
LOCATE_LANES = 8
_REDUCTIONS = ("sum", "prod", "max", "min", "avg", "band", "bor", "bxor")
_BYTE = np.dtype(np.uint8)


class Kernel(NamedTuple):
    """`kernel(left, right, target, second_target, count, ranks)`, over `count` real values."""

    operation: str
    source: DType
    target: DType

    @property
    def symbol(self) -> str:
        return f"mpicoll_{self.operation}_{self.source}_{self.target}"


def reducing(dtype: DType, reduction: str) -> Kernel:
    if dtype == dtypes.BOOL:
        reduction = dtypes.logical(reduction)
    elif dtype in dtypes.COMPLEXES:
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
        reduction = COMPLEX_PRODUCT if reduction == "prod" else reduction
    elif dtype in dtypes.INTEGERS and reduction not in ("max", "min"):
        dtype = np.dtype(f"u{dtype.itemsize}") if reduction in ("sum", "prod") else _BYTE
    return Kernel(reduction, dtype, dtype)


def is_compiled(dtype: DType, reduction: str) -> bool:
    return reduction in _REDUCTIONS and dtype in dtypes.REDUCTIONS[reduction]


def conversions(half: DType) -> tuple[Kernel, Kernel]:
    """To the accumulator, and back."""
    wide = dtypes.accumulator(half)
    return Kernel(CONVERT, half, wide), Kernel(CONVERT, wide, half)


def locating(dtype: DType) -> Kernel:
    """`kernel(x, extremes, target, indices, count, stride)` writes the indices at which `x` has the
    extreme, and elsewhere the greatest int64. A stride of 0 repeats the first LOCATE_LANES."""
    alike = np.dtype(f"u{dtype.itemsize}") if dtype in dtypes.INTEGERS else dtype
    return Kernel(LOCATE, alike, np.dtype(np.int64))


def every_kernel() -> list[Kernel]:
    kernels = [reducing(dtype, name) for name in _REDUCTIONS for dtype in dtypes.REDUCTIONS[name]]
    kernels += [kernel for half in dtypes.HALVES for kernel in conversions(half)]
    kernels += map(locating, dtypes.REDUCTIONS["min"])
    return list(dict.fromkeys(kernels))
