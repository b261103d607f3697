"""Kunlunxin XPUs: BKCL and the XPU runtime.

BKCL exports only C++ symbols and does not publish its constants, so it is reached through
bkcl_shim.cpp, compiled here against the installed header.
"""

# ruff: noqa: RUF012
import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ...errors import UnavailableError
from .backend import DeviceBackend
from .binding import Binding, open_library, path_of

_RUNTIME_ERRORS = {
    701: "bad device",
    703: "no device",
    705: "out of memory",
    707: "bad parameter",
    712: "unsupported",
    715: "timeout",
}
_LIBRARY_ERRORS = ["invalid_argument", "runtime_error", "system_error", "internal_error"]
_DTYPES = ["uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


class Bkcl(Binding):
    kind = "xpu"
    title = "BKCL"
    dlpack_types = (12,)
    runtime_calls = {
        "device_count": "xpu_device_count(*int)",
        "current_device": "xpu_current_device(*int)",
        "select": "xpu_set_device(ordinal)",
        "bus_id": "xpu_device_get_attr(buffer, pci_address=0, ordinal)",
        "allocate": "xpu_malloc(*handle, nbytes, main_memory=0)",
        "free": "xpu_free(source)",
        "allocate_pinned": "xpu_host_alloc(*handle, nbytes, flags=0)",
        "free_pinned": "xpu_host_free(source)",
        "copy": "xpu_memcpy_async(target, source, nbytes, direction, stream)",
        "new_stream": "xpu_stream_create(*handle)",
        "new_event": "xpu_event_create(*handle)",
        "record": "xpu_event_record(event, stream)",
        "block_on_event": "xpu_event_wait(event)",
        "stream_wait": "xpu_stream_wait_event(stream, event)",
    }
    library_calls = {
        "new_id": "shim_bkcl_get_unique_id(buffer)",
        "connect": "shim_bkcl_init_rank(*handle, rank, size, id)",
        "release": "shim_bkcl_destroy_context(comm)",
        "abort": "shim_bkcl_comm_abort(comm)",
        "allreduce": "shim_bkcl_all_reduce(comm, source, target, count, dtype, op, stream)",
        "reduce": "shim_bkcl_reduce(comm, source, target, count, dtype, op, root, stream)",
        "reduce_scatter": (
            "shim_bkcl_reduce_scatter(comm, source, target, count, dtype, op, stream)"
        ),
        "broadcast": "shim_bkcl_broadcast(comm, source, target, count, dtype, root, stream)",
        "allgather": "shim_bkcl_all_gather(comm, source, count, target, dtype, stream)",
        "alltoall": "shim_bkcl_all_to_all(comm, source, count, target, dtype, stream)",
        "send": "shim_bkcl_send(comm, source, count, peer, dtype, stream)",
        "recv": "shim_bkcl_recv(comm, target, count, peer, dtype, stream)",
        "begin_group": "shim_bkcl_group_start()",
        "end_group": "shim_bkcl_group_end()",
    }
    to_device, to_host, on_device = 1, 0, 2
    in_place = frozenset(["allreduce", "broadcast"])
    takes_null = False

    def load_runtime(self) -> ctypes.CDLL:
        return open_library(["libxpurt.so"], ["/usr/local/xpu/so"])

    def load_library(self) -> ctypes.CDLL:
        bkcl = path_of(open_library(["libbkcl.so"], ["/usr/local/xccl/so"]))
        shim = _build_shim(bkcl, path_of(self.runtime))

        def constant(name: str) -> int:
            return ctypes.c_int.in_dll(shim, f"shim_{name}").value

        self.dtypes = {np.dtype(name): constant(name) for name in _DTYPES}
        self.reductions = {name: constant(name) for name in ("sum", "prod", "max", "min")}
        self.id_bytes, self.library_success = constant("id_bytes"), constant("success")
        self._errors = {constant(name): name.replace("_", " ") for name in _LIBRARY_ERRORS}
        return shim

    def runtime_error(self, status: int) -> str:
        return _RUNTIME_ERRORS.get(abs(status), "unknown error")

    def library_error(self, status: int) -> str:
        return self._errors.get(status, "unknown error")

    def address_of(self, ordinal: int) -> str:
        address, previous = ctypes.c_uint64(), self.current_device()
        self.select(ordinal)  # Some releases answer for the current device, whichever is asked.
        try:
            self.bus_id(ctypes.byref(address), ctypes.sizeof(address), ordinal)
        finally:
            self.select(previous)
        n = address.value
        return f"{n >> 16:04x}:{n >> 8 & 255:02x}:{n >> 3 & 31:02x}.{n & 7}"


def _build_shim(bkcl: Path, runtime: Path) -> ctypes.CDLL:
    roots = [library.parent.parent / "include" for library in (bkcl, runtime)]
    folders = [folder for root in roots for folder in (root, root / "xpu")]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    source = Path(__file__).with_name("bkcl_shim.cpp")
    with tempfile.TemporaryDirectory(prefix="mpicoll-") as folder:
        shim = Path(folder, "bkcl_shim.so")
        options = ["-shared", "-fPIC", *(f"-I{each}" for each in folders), f"-o{shim}"]
        try:
            command = [*compiler, *options, str(source), str(bkcl)]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            return ctypes.CDLL(str(shim))
        except subprocess.CalledProcessError as error:
            errors = (line for line in error.stderr.splitlines() if "error" in line)
            reason = next(errors, error.stderr).strip()
        except OSError as error:
            reason = str(error)
    raise UnavailableError(
        f"BKCL needs a shim compiled by {compiler[0]} (or CXX) against bkcl.h, which was looked "
        f"for in {roots[0]} and CPATH: {reason}"
    )


class Xpu(DeviceBackend):
    vendor = Bkcl
    device = Bkcl.kind
