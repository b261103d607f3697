"""Finding out whether an array library's kernels give the reference's bits on a device."""

from functools import cache
from itertools import product
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ... import dtypes
from ...backend import Path
from ...dtypes import DType
from ...errors import MpicollError
from ..reference.numerics import fold, standard_arithmetic
from .folding import KernelFold, SubnormalFold, row_dtype
from .libraries import ArrayLibrary
from .memory import CommStreamScope, DeviceMemory

_RANKS = 3
"""The fewest with an order to keep, and with a reciprocal that is not exact."""
_SAMPLES = 256
_FLUSHES = "flush subnormals"
_FLOAT32 = np.dtype(np.float32)


class Verdict(NamedTuple):
    path: Path
    reason: str
    on_device: KernelFold | None = None
    """None if the host has to fold."""


@cache
def verdict_on(library: ArrayLibrary, dtype: DType, reduction: str) -> Verdict:
    """How to fold the arrays of `library`. Local. The first time, it runs a trial."""
    name = f"{library.name}'s kernels"
    if library.module is None:
        return Verdict("staged", f"the host folds them, as {library.name}'s arrays lend no kernels")
    fault = _fault(library, KernelFold, dtype, reduction)
    if fault is None and dtype == np.float16 and reduction == "prod":
        # On many ranks, a partial product can be a float32 subnormal and still count.
        fault = _fault(library, KernelFold, _FLOAT32, reduction)
    if fault is None:
        return Verdict("native", f"{name} fold them", KernelFold(library, dtype, reduction))
    if (
        fault == _FLUSHES
        and dtypes.accumulator(row_dtype(dtype, reduction)) == _FLOAT32
        and _fault(library, SubnormalFold, dtype, reduction) is None
    ):
        reason = f"{name} fold them in float64, as in float32 they {fault}"
        return Verdict("widened", reason, SubnormalFold(library, dtype, reduction))
    return Verdict("staged", f"the host folds them, as {name} for {dtype} {fault}")


def _fault(
    library: ArrayLibrary, kind: type[KernelFold], dtype: DType, reduction: str
) -> str | None:
    """What the kernels do wrong, if anything."""
    if not library.holds(seen := row_dtype(dtype, reduction)):
        return "do not exist"
    device = library.device
    stream = device.new_stream()  # So that the trial need not wait for the program's work.
    with CommStreamScope(device, stream, {}, None):
        memory = DeviceMemory(library)
        try:
            for fault, rows in _samples(dtype).items():
                fold(list(rows), reduction, expected := np.empty_like(rows[0]))
                values = rows.view(seen)
                memory.copy(there := memory.scratch(values.shape, seen), values)
                if not memory.compute(kind(library, dtype, reduction), there[0], there):
                    return "leave their results elsewhere"
                if memory.to_host(there[0]).tobytes() != expected.tobytes():
                    return fault
        except MpicollError:
            raise
        except Exception as error:
            return f"fail with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        finally:
            memory.synchronize()
            device.spare_streams.append(stream)
    return None


def _samples(dtype: DType) -> dict[str, np.ndarray]:
    """Rows for each fault to show in, in the order in which to try them."""
    random = np.random.default_rng(0)
    if dtype.kind in "biu":
        data = random.integers(256, size=(_RANKS, _SAMPLES * dtype.itemsize), dtype=np.uint8)
        data[random.random(data.shape) < 0.4] = 0
        return {"get integers wrong": data.view(dtype)}
    limits = ml_dtypes.finfo(real := row_dtype(dtype, "sum"))
    ordinary = random.standard_normal((_RANKS, _SAMPLES))
    edges = [
        sign * size for size in (0, 1, float(limits.max), np.inf, np.nan) for sign in (1, -1.0)
    ]
    with standard_arithmetic():
        tiny = ordinary * float(limits.tiny)
        tiny[1:, _SAMPLES // 2 :] = ordinary[1:, _SAMPLES // 2 :]  # For products.
        samples = {
            "fuse or approximate operations": ordinary,
            _FLUSHES: tiny,
            "mishandle zeros, infinities or NaN": np.array([*product(edges, repeat=_RANKS)]).T,
        }
        return {
            fault: np.array(rows, real, order="C").view(dtype) for fault, rows in samples.items()
        }
