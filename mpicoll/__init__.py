"""Collective communication for Python over MPI. Importing it starts nothing."""

import importlib
from types import ModuleType

from ._version import __version__
from .communicator import Communicator
from .dispatch.messages import Status
from .dispatch.work import Work, wait_any
from .errors import (
    CollectiveTimeoutError,
    MismatchError,
    MpicollError,
    PeerError,
    UnavailableError,
)
from .kernels.registry import Choice
from .transport.mailbox import ANY
from .world import get_comm, init

__all__ = [
    "ANY",
    "Choice",
    "CollectiveTimeoutError",
    "Communicator",
    "MismatchError",
    "MpicollError",
    "PeerError",
    "Status",
    "UnavailableError",
    "Work",
    "__version__",
    "get_comm",
    "init",
    "wait_any",
]

# So that help() and signatures show the public names.
for _public in (Choice, Communicator, Status, Work):
    _public.__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
