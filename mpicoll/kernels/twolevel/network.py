"""Letting compiled code call the MPI library that mpi4py has loaded."""

import ctypes
from glob import glob
from typing import NoReturn

import numpy as np

from ...errors import UnavailableError
from ...transport.family import COLLECTIVE
from ...transport.ring import Ring
from ...transport.threads import uses_mpi
from ..native.programs import Network

_FUNCTIONS = ("Isend", "Irecv", "Test", "Iprobe")
_ARGUMENTS = 7
_Function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * _ARGUMENTS)
_RDMA_DEVICES = ("/dev/infiniband/uverbs*", "/dev/cxi[0-9]*")


def has_rdma() -> bool:
    """Whether this process sees an InfiniBand, RoCE, Omni-Path, EFA or Slingshot card."""
    return any(map(glob, _RDMA_DEVICES))


class Connection:
    """A ring's `Network` record, and all that it refers to."""

    def __init__(self, ring: Ring) -> None:
        family, member = ring.family, ring.members[ring.rank]
        self._ring = ring
        self._status = family.MPI.Status()
        self._pending = np.zeros(1 + _ARGUMENTS, np.int64)
        self._callables = self._complain, uses_mpi(self._call_pending)
        self.record = Network(
            communicator=family.mpi.handle,
            byte=family.MPI.BYTE.handle,
            rank=member.rank,
            tag=member.tag(COLLECTIVE),
            status=family.MPI._addressof(self._status),
            pending=self._pending.ctypes.data,
            complain=id(self._callables[0]),
            # Below MPI_THREAD_MULTIPLE, Python sees to it that the right thread makes each call.
            relay=0 if family.threaded else id(self._callables[1]),
        )
        # A look-up in mpi4py's extension goes on into the libraries that it is linked with.
        extension = ctypes.CDLL(family.MPI.__file__)
        for name in _FUNCTIONS:
            if (function := getattr(extension, f"MPI_{name}", None)) is None:
                raise UnavailableError(f"mpi4py's MPI library does not export MPI_{name}")
            setattr(self.record, name.lower(), ctypes.cast(function, ctypes.c_void_p).value)

    def _call_pending(self) -> bool:
        address, *arguments = self._pending.tolist()
        self.record.error = _Function(address)(*arguments)
        return bool(self.record.done)

    def _complain(self) -> NoReturn:
        self._ring.give_up(self._ring.family.MPI.Exception(self.record.error))
