"""Putting mpicoll's methods into mpi4py's own classes.

Subclasses would not do for a whole program. `MPI.Intracomm(comm)`, `MPI.Comm.Bcast(comm, x)` and a
communicator that comes back from C all bypass them, and if only some ranks do so, the job hangs.
"""

import ctypes
import functools
import gc
from typing import Any

from mpi4py import MPI

from ..errors import UnavailableError
from ..transport.family import Family
from . import requests, route
from .methods import METHODS


@functools.cache
def install() -> None:
    for name, method in METHODS.items():
        replace(MPI.Comm if hasattr(MPI.Comm, name) else MPI.Intracomm, name, method)
    for name in requests.COMPLETIONS:
        replace(MPI.Request, name, requests.completing(name))
    Family.__init__ = _bypassing(Family.__init__)  # type: ignore[method-assign]


def replace(cls: type, name: str, value: Any) -> None:
    """As `setattr`, which compiled classes refuse."""
    for attributes in gc.get_referents(vars(cls)):
        if type(attributes) is dict and name in attributes:
            attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
    if vars(cls)[name] is not value:
        raise UnavailableError(
            "this Python does not let mpi4py's classes be changed; use mpicoll.mpi.wrap(comm)"
        )


def _bypassing(function: Any) -> Any:
    """The collectives with which a ring is made cannot run on a ring."""

    @functools.wraps(function)
    def bypassing(*args: Any, **kwargs: Any) -> Any:
        route.this_thread.refusal = "the communicator is mpicoll's own"
        try:
            return function(*args, **kwargs)
        finally:
            del route.this_thread.refusal

    return bypassing
