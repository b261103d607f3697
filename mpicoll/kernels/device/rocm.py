"""AMD GPUs: RCCL and HIP."""

# ruff: noqa: RUF012
import ctypes
import os
from pathlib import Path

from ...errors import UnavailableError
from .backend import DeviceBackend
from .binding import open_library, path_of, text_of
from .dlpack import ROCM
from .nccl import NcclFamily

_DEVICE_MEMORY, _MANAGED_MEMORY = 2, 3
_OLDEST_HIP = 6
"""Before it, the kinds of memory had other numbers."""


class Rccl(NcclFamily):
    kind = "rocm"
    title = "RCCL"
    dlpack_types = (ROCM,)
    runtime_calls = {
        "device_count": "hipGetDeviceCount(*int)",
        "current_device": "hipGetDevice(*int)",
        "select": "hipSetDevice(ordinal)",
        "bus_id": "hipDeviceGetPCIBusId(buffer, length, ordinal)",
        "locate": "hipPointerGetAttributes(buffer, source)",
        "allocate": "hipMalloc(*handle, nbytes)",
        "free": "hipFree(source)",
        "allocate_pinned": "hipHostMalloc(*handle, nbytes, portable=1)",
        "free_pinned": "hipHostFree(source)",
        "copy": "hipMemcpyAsync(target, source, nbytes, direction, stream)",
        "copy_rows": (
            "hipMemcpy2DAsync(target, target_step, source, source_step, nbytes, count, "
            "direction, stream)"
        ),
        "new_stream": "hipStreamCreateWithFlags(*handle, non_blocking=1)",
        "capture_state": "hipStreamIsCapturing(stream, *int)",
        "exchange_capture_mode": "hipThreadExchangeStreamCaptureMode(buffer)",
        "new_event": "hipEventCreateWithFlags(*handle, no_timing=2)",
        "record": "hipEventRecord(event, stream)",
        "query_event": "hipEventQuery(event)",
        "stream_wait": "hipStreamWaitEvent(stream, event, flags=0)",
    }
    library_calls = {
        **NcclFamily.library_calls,
        "alltoall": "?ncclAllToAll(source, target, count, dtype, comm, stream)",
    }
    # Without avg, whose rounding the trial at start-up could not tell from a fault.
    reductions = {"sum": 0, "prod": 1, "max": 2, "min": 3}
    default_stream = 0
    capture_blocks_events = True

    def load_runtime(self) -> ctypes.CDLL:
        # The names without a number are for copies that a framework has brought.
        names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"]
        runtime, version = open_library(names, [_folder()]), ctypes.c_int()
        runtime.hipRuntimeGetVersion(ctypes.byref(version))
        if 0 < (major := version.value // 10_000_000) < _OLDEST_HIP:
            raise UnavailableError(
                f"{path_of(runtime)} is too old: it is HIP {major}, not {_OLDEST_HIP} or newer"
            )
        return runtime

    def load_library(self) -> ctypes.CDLL:
        return open_library(["librccl.so.1", "librccl.so"], [_folder()])

    def runtime_error(self, status: int) -> str:
        self.runtime.hipGetLastError()  # Or a framework would find it, and take it for its own.
        return text_of(self.runtime.hipGetErrorString, status)

    def ordinal_of(self, address: int) -> int | None:
        attributes = (ctypes.c_int * 64)()  # It begins with the type and the device, and grows.
        self.locate(attributes, address)
        return attributes[1] if attributes[0] in (_DEVICE_MEMORY, _MANAGED_MEMORY) else None


def _folder() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")


class Rocm(DeviceBackend):
    vendor = Rccl
    device = Rccl.kind
