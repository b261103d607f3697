"""How a reduction keeps the numeric contract with what a vendor's library has."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...backend import Path
from ...dtypes import DType
from .memory import Assign, Conversion, cast

Natives = Collection[tuple[DType, str]]
"""The dtypes and reductions that the library gets right."""

_BYTE = np.dtype(np.uint8)
_CARRIERS = [np.dtype(name) for name in ("uint8", "int16", "int32", "int64")]


class VendorReduction(NamedTuple):
    path: Path
    reason: str
    seen: Any = None
    """The dtype as which the caller's arrays are read and written."""
    wire: Any = None
    """The dtype that the library reduces."""
    reduction: str = ""
    encode: Conversion | None = None
    """From `seen` to `wire`."""
    decode: Conversion | None = None
    on_bits: bool = False
    """Whether the conversions need a library's integer kernels."""


def choose(
    dtype: DType, reduction: str, ranks: int, natives: Natives, title: str
) -> VendorReduction:
    """The fastest right way for the library called `title` to reduce `dtype`."""
    if dtype.kind == "b":
        method = _logical(dtypes.logical(reduction), natives)
    elif dtype.kind in "iu":
        method = _integer(dtype, reduction, natives)
    elif reduction in ("max", "min"):
        method = _ordered(dtype, reduction, natives)
    elif dtype.kind == "c" and reduction == "prod":
        method = None
    else:
        method = _arithmetic(dtype, reduction, ranks, natives)
    if method is None:
        return VendorReduction(
            "staged", f"{title} has no {reduction} for {dtype}, or any type that holds it"
        )
    return method._replace(reason=f"{title} {method.reason}")


def _carrier(dtype: DType, reduction: str, natives: Natives) -> DType | None:
    """The narrowest integers that the library reduces and that hold each value of `dtype`."""
    fitting = (each for each in (dtype, *_CARRIERS) if np.can_cast(dtype, each))
    return next((each for each in fitting if (each, reduction) in natives), None)


def _integer(dtype: DType, reduction: str, natives: Natives) -> VendorReduction | None:
    if (wire := _carrier(dtype, reduction, natives)) is None:
        return None
    if wire == dtype:
        return VendorReduction("native", f"reduces {dtype}", dtype, dtype, reduction)
    # Wrapping in the wider type first changes none of the low bits.
    return VendorReduction(
        "widened", f"reduces {dtype} as {wire}", dtype, wire, reduction, cast, cast
    )


def _logical(logical: str, natives: Natives) -> VendorReduction | None:
    reduction = {"bor": "max", "band": "min", "bxor": "sum"}[logical]
    if (wire := _carrier(_BYTE, reduction, natives)) is None:
        return None
    reason = f"reduces bool as 0 and 1 in {wire}"
    return VendorReduction("widened", reason, _BYTE, wire, reduction, _truth, _parity, on_bits=True)


def _arithmetic(
    dtype: DType, reduction: str, ranks: int, natives: Natives
) -> VendorReduction | None:
    real = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    wire, steps = dtypes.accumulator(real), []
    encode = decode = None if wire == real else cast
    if encode is not None:
        steps.append(f"as {wire}, to round only once")
    if reduction == "avg" and (wire, reduction) not in natives:
        reduction, decode = "sum", partial(_divide, ranks)
        steps.append("as a sum that is then divided")
    if (wire, reduction) not in natives:
        return None
    reason = f"reduces {dtype} {', and '.join(steps)}".strip()
    return VendorReduction(
        "widened" if steps else "native", reason, real, wire, reduction, encode, decode
    )


def _ordered(dtype: DType, reduction: str, natives: Natives) -> VendorReduction | None:
    """The libraries drop NaN and confuse the zeros, so floats go as integers of the same order."""
    bits = np.dtype(f"i{dtype.itemsize}")
    if (wire := _carrier(bits, reduction, natives)) is None:
        return None
    infinity, width = int(np.array(np.inf, dtype).view(bits)), 8 * dtype.itemsize
    winner = int(np.iinfo(bits).max if reduction == "max" else np.iinfo(bits).min)
    encode, decode = partial(_to_keys, width, infinity, winner), partial(_from_keys, width)
    reason = f"would lose NaN in {dtype}, so it reduces {wire} keys of the same order"
    return VendorReduction("widened", reason, bits, wire, reduction, encode, decode, on_bits=True)


def _truth(assign: Assign, target: Any, source: Any) -> None:
    assign(target, source != 0)


def _parity(assign: Assign, target: Any, source: Any) -> None:
    assign(target, source & 1)


def _divide(ranks: int, assign: Assign, target: Any, source: Any) -> None:
    assign(target, source / ranks)


def _flipped(width: int, bits: Any) -> Any:
    """Turns the order of the negative numbers round. It is its own inverse."""
    return bits ^ ((bits >> (width - 1)) & ((1 << (width - 1)) - 1))


def _to_keys(
    width: int, infinity: int, winner: int, assign: Assign, target: Any, bits: Any
) -> None:
    is_nan = (infinity - (bits & ((1 << (width - 1)) - 1))) >> (width - 1)
    assign(target, (_flipped(width, bits) & ~is_nan) | (is_nan & winner))


def _from_keys(width: int, assign: Assign, target: Any, keys: Any) -> None:
    # Either winner flips back into a NaN.
    assign(target, _flipped(width, keys))
