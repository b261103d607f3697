"""What NCCL has in common with RCCL, and the CUDA runtime with HIP."""

# ruff: noqa: RUF012
import ctypes
import struct
from typing import Any

import numpy as np

from .binding import Binding, VendorError, text_of

_ID_BYTES = 128
_IN_PROGRESS = 7
_RELAXED_CAPTURE = 2
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16"
_CONFIG = struct.Struct("NIIi")
"""ncclConfig_t as release 2.14 had it: size, magic, version, blocking."""


class _IdByValue(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * _ID_BYTES),)

    @classmethod
    def from_param(cls, value: Any) -> "_IdByValue":
        return cls.from_buffer_copy(value)


class NcclFamily(Binding):
    library_calls = {
        "version": "ncclGetVersion(*int)",
        "new_id": "ncclGetUniqueId(buffer)",
        "connect": "ncclCommInitRankConfig(*handle, size, id, rank, config)",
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
    busy = {"query_event": 600} | dict.fromkeys(library_calls, _IN_PROGRESS)
    # Non-blocking, because only then can a call that a lost peer holds up be aborted.
    config = _CONFIG.pack(_CONFIG.size, 0xCAFEBEEF, 21400, False)
    to_device, to_host, on_device = 1, 2, 3
    implicit_streams = (1, 2)
    in_place = frozenset(
        ["allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "gather", "scatter"]
    )
    dtypes = {np.dtype(name): code for code, name in enumerate(_DTYPES.split())}
    reductions = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4}
    id_bytes = _ID_BYTES

    def library_error(self, status: int) -> str:
        detail = text_of(self.library.ncclGetLastError, None)
        return "; ".join(filter(None, [text_of(self.library.ncclGetErrorString, status), detail]))

    def release_name(self) -> str:
        number = self.version()
        return f"{self.title} {number // 10000}.{number // 100 % 100}.{number % 100}"

    def poll(self, comm: int) -> bool:
        if (status := self.health(comm)) not in (self.library_success, _IN_PROGRESS):
            reason = self.library_error(status)
            raise VendorError(f"{self.title} reports: {reason} (status {status})")
        return bool(status != _IN_PROGRESS)

    def enter_watchdog(self) -> None:
        # Otherwise polling an event would spoil a graph that another thread is capturing.
        self.exchange_capture_mode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
