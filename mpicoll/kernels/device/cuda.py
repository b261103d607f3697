"""NVIDIA GPUs: NCCL and the CUDA runtime."""

# ruff: noqa: RUF012
import ctypes
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .backend import DeviceBackend
from .binding import Binding, VendorError, open_library, text_of

_ID_BYTES = 128
_IN_PROGRESS = 7
_RELAXED_CAPTURE = 2
_DEVICE_MEMORY, _MANAGED_MEMORY = 2, 3
_FIRST_TO_SHARE_A_GPU = 23003
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16"


class _IdByValue(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * _ID_BYTES),)

    @classmethod
    def from_param(cls, value: Any) -> "_IdByValue":
        return cls.from_buffer_copy(value)


class Nccl(Binding):
    kind = "cuda"
    title = "NCCL"
    dlpack_types = (2, 13)
    runtime_calls = {
        "device_count": "cudaGetDeviceCount(*int)",
        "current_device": "cudaGetDevice(*int)",
        "select": "cudaSetDevice(ordinal)",
        "bus_id": "cudaDeviceGetPCIBusId(buffer, length, ordinal)",
        "locate": "cudaPointerGetAttributes(buffer, source)",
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
    library_calls = {
        "version": "ncclGetVersion(*int)",
        "new_id": "ncclGetUniqueId(buffer)",
        "connect": "ncclCommInitRank(*handle, size, id, rank)",
        "release": "ncclCommDestroy(comm)",
        "abort": "ncclCommAbort(comm)",
        "health": "ncclCommGetAsyncError(comm, *int)",
        "allreduce": "ncclAllReduce(source, target, count, dtype, op, comm, stream)",
        "reduce": "ncclReduce(source, target, count, dtype, op, root, comm, stream)",
        "reduce_scatter": "ncclReduceScatter(source, target, count, dtype, op, comm, stream)",
        "broadcast": "ncclBroadcast(source, target, count, dtype, root, comm, stream)",
        "allgather": "ncclAllGather(source, target, count, dtype, comm, stream)",
        "alltoall": "?ncclAlltoAll(source, target, count, dtype, comm, stream)",
        "gather": "?ncclGather(source, target, count, dtype, root, comm, stream)",
        "scatter": "?ncclScatter(source, target, count, dtype, root, comm, stream)",
        "send": "ncclSend(source, count, dtype, peer, comm, stream)",
        "recv": "ncclRecv(target, count, dtype, peer, comm, stream)",
        "begin_group": "ncclGroupStart()",
        "end_group": "ncclGroupEnd()",
    }
    types = {"id": _IdByValue}
    busy = {"query_event": 600}
    to_device, to_host, on_device = 1, 2, 3
    default_stream = 1
    in_place = frozenset(
        ["allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "gather", "scatter"]
    )
    documented = True
    dtypes = {np.dtype(name): code for code, name in enumerate(_DTYPES.split())}
    reductions = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
    id_bytes = _ID_BYTES

    def load_runtime(self) -> ctypes.CDLL:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
        folders = [*_wheels("cu13"), *_wheels("cuda_runtime"), toolkit]
        return open_library(["libcudart.so.13", "libcudart.so.12"], folders)

    def load_library(self) -> ctypes.CDLL:
        return open_library(["libnccl.so.2"], _wheels("nccl"))

    def runtime_error(self, status: int) -> str:
        self.runtime.cudaGetLastError()  # Or a framework would find it, and take it for its own.
        return text_of(self.runtime.cudaGetErrorString, status)

    def library_error(self, status: int) -> str:
        detail = text_of(self.library.ncclGetLastError, None)
        return "; ".join(filter(None, [text_of(self.library.ncclGetErrorString, status), detail]))

    def release_name(self) -> str:
        number = self.version()
        return f"NCCL {number // 10000}.{number // 100 % 100}.{number % 100}"

    def disguise(self) -> object:
        allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "").strip() == "1"
        if allowed and self.version() >= _FIRST_TO_SHARE_A_GPU:
            return os.getpid()
        return os.environ.get("NCCL_HOSTID")

    def ordinal_of(self, address: int) -> int | None:
        attributes = (ctypes.c_int * 64)()  # It begins with the type and the device, and grows.
        self.locate(attributes, address)
        return attributes[1] if attributes[0] in (_DEVICE_MEMORY, _MANAGED_MEMORY) else None

    def check_health(self, comm: int) -> None:
        if (status := self.health(comm)) not in (self.library_success, _IN_PROGRESS):
            raise VendorError(f"NCCL reports: {self.library_error(status)} (status {status})")

    def enter_watchdog(self) -> None:
        # Otherwise polling an event would spoil a graph that another thread is capturing.
        self.exchange_capture_mode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


def _wheels(name: str) -> list[Path]:
    folders = (Path(entry, "nvidia", name, "lib") for entry in sys.path)
    return [folder for folder in folders if folder.is_dir()]


class Cuda(DeviceBackend):
    vendor = Nccl
    device = Nccl.kind
