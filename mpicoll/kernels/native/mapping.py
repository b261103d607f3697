"""Memory that all ranks of a host map. It has no name, so no crash can leave it behind."""

import ctypes
import mmap
import os
import secrets
import weakref
from functools import cache
from pathlib import Path

import numpy as np

from ...errors import UnavailableError
from ...transport.group import RingGroup
from ..registry import together

# Python's own mmap would keep a file descriptor for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mremap.argtypes = (ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p)
_MFD_CLOEXEC = 1
_STRICT_ACCOUNTING = "2"
_MAP_NORESERVE = 0x4000
_MREMAP_TO_FIXED = 3


def memory_file(name: str) -> int:
    """The descriptor of a new file in no file system. conda's Python lacks os.memfd_create."""
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise _last_error()
    return int(descriptor)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Mapping:
    """One part for each rank, unmapped by `unmap` or with the last array that views it."""

    def __init__(
        self, descriptor: int, nbytes: int, name: int, own: range, is_dense: bool = True
    ) -> None:
        """`own` is this rank's part. A `descriptor` of -1 gives private memory."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        kind = private if descriptor < 0 else mmap.MAP_SHARED
        self.address: int = _libc.mmap(None, nbytes, access, kind, descriptor, 0)
        if self.address == -1:
            raise _last_error()
        self.unmap = weakref.finalize(self, _libc.munmap, self.address, nbytes)
        self.unmap.atexit = False
        _libc.madvise(
            self.address, nbytes, mmap.MADV_HUGEPAGE if is_dense else mmap.MADV_NOHUGEPAGE
        )
        self.nbytes = nbytes
        self.own = own
        self.name = name
        """The same in all ranks, and no other mapping's."""
        self.__array_interface__ = {
            "data": (self.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    def view(self) -> np.ndarray:
        return np.asarray(self)

    def snapshot(self) -> "Mapping":
        """Private memory of the same size, which holds a copy of this rank's part."""
        copy, start = Mapping(-1, self.nbytes, self.name, self.own), self.own.start
        ctypes.memmove(copy.address + start, self.address + start, len(self.own))
        return copy

    def replace_by(self, snapshot: "Mapping") -> None:
        """Move the pages of `snapshot` to this mapping's addresses."""
        snapshot.unmap.detach()
        _libc.mremap(snapshot.address, self.nbytes, self.nbytes, _MREMAP_TO_FIXED, self.address)

    def forbid(self) -> None:
        """Make any access from this process a fault."""
        _libc.mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(self.nbytes), 0)


def share(group: RingGroup, part_bytes: int, *, is_sparse: bool = False) -> Mapping:
    """Map zeroed memory on all ranks, or raise UnavailableError on all. Collective.

    If it `is_sparse`, all but the first page of each part is committed only once it is touched.
    """
    nbytes, descriptor = part_bytes * group.size, -1
    own = range(group.rank * part_bytes, (group.rank + 1) * part_bytes)

    def create() -> tuple[str, int, int] | str:
        nonlocal descriptor
        try:
            if nbytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
                return f"{nbytes} bytes are more than the host has"
            descriptor = memory_file("mpicoll")
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
        except OSError as error:
            return repr(error)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return path, os.fstat(descriptor).st_ino, secrets.randbits(62) + 1

    def attach() -> Mapping:
        nonlocal descriptor
        if group.rank:
            ring = group.ring
            first = ring.family.processes[ring.members[group.ranks[0]].rank]
            if not first.is_visible() or os.stat(path).st_ino != inode:
                raise UnavailableError("the ranks are in different process namespaces")
            descriptor = os.open(path, os.O_RDWR)
        # Reserved now, a lack of memory is an error and not a later SIGBUS. Each rank reserves
        # its own part, which puts it on that rank's NUMA node.
        is_lazy = is_sparse and _overcommits()
        os.posix_fallocate(descriptor, own.start, mmap.PAGESIZE if is_lazy else part_bytes)
        return Mapping(descriptor, nbytes, name, own, not is_lazy)

    try:
        created = group.allgather_object(None if group.rank else create())[0]
        if isinstance(created, str):
            where = f" ({group.ring.name(group.ranks[0])})" * (group.size > 1)
            raise UnavailableError(created + where)
        path, inode, name = created
        return together(group, attach)
    finally:
        if descriptor >= 0:
            os.close(descriptor)


@cache
def _overcommits() -> bool:
    """Whether shared pages can be left to their first touch as safely as any others."""
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() != _STRICT_ACCOUNTING
    except OSError:
        return False
