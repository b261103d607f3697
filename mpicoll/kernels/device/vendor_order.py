"""Reductions in the vendor's library, which keep the numeric contract but for the order."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import dtypes
from ...backend import Call, Path
from ...dtypes import DType
from .array import DeviceArray
from .connection import Natives, VendorConnection
from .folding import OrderKeys
from .memory import Assign, Conversion, DeviceMemory, cast
from .pieces import pieces

WIDENED_BYTES = 64 << 20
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


def reduce(
    connection: VendorConnection,
    memory: DeviceMemory,
    method: VendorReduction,
    call: Call,
    x: Any,
    out: Any,
    chunk_bytes: int,
) -> None:
    """Queue `call` by a `method` that is not staged, widening `chunk_bytes` at a time."""
    reduction, on_bits = method.reduction, method.on_bits
    if method.seen != call.dtype:
        x, out = x.view(method.seen), None if out is None else out.view(method.seen)
    if method.encode is None:
        connection.reduce(call, x, out, reduction, memory)
        if method.decode is not None and out is not None:
            memory.convert(method.decode, out, out, on_bits)
        return
    decode: Conversion = method.decode  # type: ignore[assignment]
    nbytes = chunk_bytes * x.itemsize // method.wire.itemsize
    for part, sent, received in pieces(call, x, out, nbytes):
        wide = result = memory.scratch((sent.length,), method.wire)
        for place, packed in sent.parts:
            memory.convert(method.encode, _cut(wide, packed), x[place], on_bits)
        if call.collective.splits:
            result = memory.scratch((received.length,), method.wire)
        connection.reduce(part, wide, None if out is None else result, reduction, memory)
        for place, packed in received.parts:
            memory.convert(decode, out[place], _cut(result, packed), on_bits)


def _cut(array: DeviceArray, part: slice) -> DeviceArray:
    """Keeps a whole array as it is, since its library has a tensor of it already."""
    return array if part.stop - part.start == array.size else array[part]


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
    keys = OrderKeys(dtype, reduction)
    if (wire := _carrier(bits := keys.dtype, reduction, natives)) is None:
        return None
    encode, decode = partial(_apply, keys.encode), partial(_apply, keys.decode)
    reason = f"would lose NaN in {dtype}, so it reduces {wire} keys of the same order"
    return VendorReduction("widened", reason, bits, wire, reduction, encode, decode, on_bits=True)


def _truth(assign: Assign, target: Any, source: Any) -> None:
    assign(target, source != 0)


def _parity(assign: Assign, target: Any, source: Any) -> None:
    assign(target, source & 1)


def _divide(ranks: int, assign: Assign, target: Any, source: Any) -> None:
    assign(target, source / ranks)


def _apply(function: Callable[[Any], Any], assign: Assign, target: Any, source: Any) -> None:
    assign(target, function(source))
