"""Extensions that call MPI themselves, and may keep the GIL while they wait for other ranks.

The ring's thread could not run meanwhile, so beside one the nonblocking collectives stay on MPI.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import metadata
from types import ModuleType

LOADED = "an extension that calls MPI is loaded, and may keep the GIL while it waits"
PATIENCE = 1.0
"""Seconds that such a rank waits, once, for its thread to tell the others. They may not come until
its call has returned."""


def any_loaded() -> bool:
    """On this rank, which the others need not be like."""
    return _any_among(len(sys.modules))


@lru_cache(maxsize=1)
def _any_among(module_count: int) -> bool:
    files = (
        vars(module).get("__file__")
        for name, module in tuple(sys.modules.items())
        if type(module) is ModuleType and not name.startswith("mpi4py.")
    )
    compiled = (file for file in files if type(file) is str and file.endswith(".so"))
    return "numba_mpi" in sys.modules or any(map(_links_mpi, compiled))


class ImportWatch:
    """For `sys.meta_path`. It finds nothing, but hears of each new import."""

    def __init__(self, on_import: Callable[[], None]) -> None:
        self._on_import = on_import

    def find_spec(self, *arguments: object, **options: object) -> None:
        self._on_import()


@cache
def _links_mpi(file: str) -> bool:
    try:
        # A look-up goes on into the libraries that the file is linked with.
        return hasattr(ctypes.CDLL(file, os.RTLD_NOLOAD), "MPI_Wait")
    except OSError:
        return False


@cache
def installed() -> str | None:
    """Why to allow for one that may yet be imported. This is the same on all ranks."""
    if any(metadata.distributions(name="petsc4py")):
        library = "petsc4py"
    elif any(need.startswith("mpi4py") for need in _needs_of("h5py")):
        library = "parallel h5py"
    else:
        return None
    return f"{library} is installed, which keeps the GIL while it waits for other ranks"


def _needs_of(name: str) -> list[str]:
    return [need for found in metadata.distributions(name=name) for need in found.requires or ()]
