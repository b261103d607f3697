"""Memory that all ranks of a host map. It has no name, so no crash can leave it behind."""

import ctypes
import mmap
import os
import secrets
import weakref
from contextlib import ExitStack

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
_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """The descriptor of a new file in no file system. conda's Python lacks os.memfd_create."""
    if (descriptor := _libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise _last_error()
    return int(descriptor)


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Mapping:
    """One part for each rank, unmapped by `unmap` or with the last array that views it."""

    def __init__(self, descriptor: int, nbytes: int, name: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, nbytes, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == -1:
            raise _last_error()
        self.unmap = weakref.finalize(self, _libc.munmap, self.address, nbytes)
        self.unmap.atexit = False
        _libc.madvise(self.address, nbytes, mmap.MADV_HUGEPAGE)
        self.nbytes = nbytes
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


def share(group: RingGroup, part_bytes: int) -> Mapping:
    """Map zeroed memory on all ranks, or raise UnavailableError on all. Collective."""
    nbytes = part_bytes * group.size
    with ExitStack() as opened:

        def kept(descriptor: int) -> int:
            opened.callback(os.close, descriptor)
            return descriptor

        def create() -> tuple[str, int, int] | None:
            if group.rank:
                return None
            if nbytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
                raise UnavailableError(f"{nbytes} bytes are more than the host has")
            descriptor = kept(memory_file("mpicoll"))
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            return path, os.fstat(descriptor).st_ino, secrets.randbits(62) + 1

        def attach() -> Mapping:
            ring = group.ring
            first = ring.family.processes[ring.members[group.ranks[0]].rank]
            if not first.is_visible() or os.stat(path).st_ino != inode:
                raise UnavailableError("the ranks are in different process namespaces")
            descriptor = kept(os.open(path, os.O_RDWR))
            # Reserved now, a lack of memory is an error and not a later SIGBUS. Each rank
            # reserves its own part, which puts it on that rank's NUMA node.
            os.posix_fallocate(descriptor, group.rank * part_bytes, part_bytes)
            return Mapping(descriptor, nbytes, name)

        path, inode, name = group.allgather_object(together(group, create))[0]
        return together(group, attach)
