"""NVIDIA GPUs: NCCL, and CUDA's runtime and driver."""

# ruff: noqa: RUF012
import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from .backend import DeviceBackend
from .binding import open_library, text_of
from .dlpack import CUDA
from .nccl import NcclFamily

_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9
_DEVICE_MEMORY, _UNIFIED_MEMORY = 2, 4
_FIRST_TO_SHARE_A_GPU = 23003


class Nccl(NcclFamily):
    kind = "cuda"
    title = "NCCL"
    dlpack_types = (CUDA, 13)  # The second is managed memory.
    runtime_calls = {
        "device_count": "cudaGetDeviceCount(*int)",
        "current_device": "cudaGetDevice(*int)",
        "bus_id": "cudaDeviceGetPCIBusId(buffer, length, ordinal)",
        "allocate": "cudaMalloc(*handle, nbytes)",
        "free": "cudaFree(source)",
        "allocate_pinned": "cudaHostAlloc(*handle, nbytes, portable=1)",
        "free_pinned": "cudaFreeHost(source)",
        "copy": "cudaMemcpyAsync(target, source, nbytes, direction, stream)",
        "copy_rows": (
            "cudaMemcpy2DAsync(target, target_step, source, source_step, nbytes, count, "
            "direction, stream)"
        ),
        "new_stream": "cudaStreamCreateWithFlags(*handle, non_blocking=1)",
        "capture_state": "cudaStreamIsCapturing(stream, *int)",
        "exchange_capture_mode": "cudaThreadExchangeStreamCaptureMode(buffer)",
        "new_event": "cudaEventCreateWithFlags(*handle, no_timing=2)",
        "record": "cudaEventRecord(event, stream)",
        "query_event": "cudaEventQuery(event)",
        "stream_wait": "cudaStreamWaitEvent(stream, event, flags=0)",
    }
    # The runtime's counterparts of these open a context, of about 500 MiB, on the thread's device.
    # That is GPU 0 unless the program has chosen one.
    driver_calls = {
        "read_attributes": "cuPointerGetAttributes(length, buffer, target, source)",
        "device_handle": "cuDeviceGet(*int, ordinal)",
        "retain_context": "cuDevicePrimaryCtxRetain(*handle, device)",
        "push_context": "cuCtxPushCurrent_v2(context)",
        "pop_context": "cuCtxPopCurrent_v2(*handle)",
    }
    default_stream = 1
    documented = True

    def __init__(self) -> None:
        super().__init__()
        self._driver = open_library(["libcuda.so.1"], [])
        self.bind(self._driver, self.driver_calls, 0, self._driver_error)
        self._context_of = cache(lambda ordinal: self.retain_context(self.device_handle(ordinal)))

    def load_runtime(self) -> ctypes.CDLL:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
        folders = [*_wheels("cu13"), *_wheels("cuda_runtime"), toolkit]
        return open_library(["libcudart.so.13", "libcudart.so.12"], folders)

    def load_library(self) -> ctypes.CDLL:
        return open_library(["libnccl.so.2"], _wheels("nccl"))

    def runtime_error(self, status: int) -> str:
        self.runtime.cudaGetLastError()  # Or a framework would find it, and take it for its own.
        return text_of(self.runtime.cudaGetErrorString, status)

    def disguise(self) -> object:
        allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "").strip() == "1"
        if allowed and self.version() >= _FIRST_TO_SHARE_A_GPU:
            return os.getpid()
        return os.environ.get("NCCL_HOSTID")

    def ordinal_of(self, address: int) -> int | None:
        kind, ordinal = answers = ctypes.c_int(), ctypes.c_int()
        places = (ctypes.c_void_p * 2)(*map(ctypes.addressof, answers))
        self.read_attributes(2, (ctypes.c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL), places, address)
        return ordinal.value if kind.value in (_DEVICE_MEMORY, _UNIFIED_MEMORY) else None

    def enter(self, ordinal: int) -> Callable[[], object] | None:
        if self.current_device() == ordinal:
            return None
        self.push_context(self._context_of(ordinal))
        return self.pop_context

    def _driver_error(self, status: int) -> str:
        text = ctypes.c_char_p()
        self._driver.cuGetErrorString(status, ctypes.byref(text))
        return (text.value or b"unknown error").decode(errors="replace")


def _wheels(name: str) -> list[Path]:
    folders = (Path(entry, "nvidia", name, "lib") for entry in sys.path)
    return [folder for folder in folders if folder.is_dir()]


class Cuda(DeviceBackend):
    vendor = Nccl
    device = Nccl.kind
