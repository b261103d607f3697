"""Cambricon MLUs: CNCL and CNRT."""

# ruff: noqa: RUF012
import ctypes
import os
from pathlib import Path

import numpy as np

from .backend import DeviceBackend
from .binding import Binding, VendorError, open_library, text_of

_DTYPES = {
    0x10: "float16 bfloat16 float32",
    0x20: "int8 int16 int32 int64",
    0x30: "uint8 uint16 uint32 uint64",
}


class Cncl(Binding):
    kind = "mlu"
    title = "CNCL"
    dlpack_types = (12,)
    runtime_calls = {
        "device_count": "cnrtGetDeviceCount(*int)",
        "current_device": "cnrtGetDevice(*int)",
        "select": "cnrtSetDevice(ordinal)",
        "bus_id": "cnrtDeviceGetPCIBusId(buffer, length, ordinal)",
        "allocate": "cnrtMalloc(*handle, nbytes)",
        "free": "cnrtFree(source)",
        "allocate_pinned": "cnrtHostMalloc(*handle, nbytes)",
        "free_pinned": "cnrtFreeHost(source)",
        "copy": "cnrtMemcpyAsync_V2(target, source, nbytes, stream, direction)",
        "new_stream": "cnrtQueueCreate(*handle)",
        "capture_state": "?cnrtQueueIsCapturing(stream, *int)",
        "new_event": "cnrtNotifierCreate(*handle)",
        "record": "cnrtPlaceNotifier(event, stream)",
        "query_event": "cnrtQueryNotifier(event)",
        "stream_wait": "cnrtQueueWaitNotifier(event, stream, flags=0)",
    }
    library_calls = {
        "new_id": "cnclGetCliqueId(buffer)",
        "connect": "cnclInitComms(*handle, comms=1, &ordinal, &rank, size, id)",
        "release": "cnclFreeComm(comm)",
        "abort": "cnclAbortComm(comm)",
        "health": "?cnclGetCommAsyncError(comm)",
        "allreduce": "cnclAllReduce(source, target, count, dtype, op, comm, stream)",
        "reduce": "cnclReduce(source, target, count, dtype, op, root, comm, stream)",
        "reduce_scatter": "cnclReduceScatter(source, target, count, dtype, op, comm, stream)",
        "broadcast": "cnclBroadcast(source, target, count, dtype, root, comm, stream)",
        "allgather": "cnclAllGather(source, target, count, dtype, comm, stream)",
        "alltoall": "?cnclAlltoAll(source, target, count, dtype, comm, stream)",
        "send": "cnclSend(source, count, dtype, peer, comm, stream)",
        "recv": "cnclRecv(target, count, dtype, peer, comm, stream)",
        "begin_group": "cnclGroupStart()",
        "end_group": "cnclGroupEnd()",
    }
    busy = {"query_event": 1, "health": 0x06}
    to_device, to_host, on_device = 0, 2, 1
    in_place = frozenset(["allreduce", "reduce", "reduce_scatter", "broadcast", "allgather"])
    dtypes = {
        np.dtype(name): code
        for first, names in _DTYPES.items()
        for code, name in enumerate(names.split(), first)
    }
    reductions = {"sum": 0, "prod": 1, "max": 2, "min": 3}
    id_bytes = 136

    def load_runtime(self) -> ctypes.CDLL:
        return open_library(["libcnrt.so"], [_folder()])

    def load_library(self) -> ctypes.CDLL:
        return open_library(["libcncl.so"], [_folder()])

    def runtime_error(self, status: int) -> str:
        return text_of(self.runtime.cnrtGetErrorStr, status)

    def library_error(self, status: int) -> str:
        return text_of(self.library.cnclGetErrorStr, status)

    def release_name(self) -> str:
        parts = [ctypes.c_int() for _ in range(3)]
        if status := self.library.cnclGetLibVersion(*map(ctypes.byref, parts)):
            raise VendorError(f"cnclGetLibVersion failed: {self.library_error(status)}")
        return f"CNCL {'.'.join(str(part.value) for part in parts)}"


def _folder() -> Path:
    return Path(os.environ.get("NEUWARE_HOME", "/usr/local/neuware"), "lib64")


class Mlu(DeviceBackend):
    vendor = Cncl
    device = Cncl.kind
