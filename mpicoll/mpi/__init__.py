"""mpi4py communicators whose collectives run on mpicoll. Importing this does not start MPI."""

from typing import Any

__all__ = ["install", "wrap"]


def wrap(mpi_comm: Any) -> Any:
    """An mpi4py communicator with `mpi_comm`'s handle, whose collectives run on mpicoll.

    So do those of the communicators made from it. The call is local, but for any one collective
    all ranks must use a wrapped communicator, or none. Raises TypeError unless given an `MPI.Comm`.
    """
    from . import communicators

    return communicators.wrap(mpi_comm)


def install() -> None:
    """Run the collectives of all mpi4py communicators on mpicoll, as `mpicoll run` does.

    All ranks must call it, at the same place among their collectives. It imports `mpi4py.MPI`,
    which starts MPI as `mpi4py.rc` says. A second call does nothing.
    """
    # First, since under `mpicoll run` this import calls `install` itself.
    from mpi4py import MPI  # noqa: F401

    from . import installation

    installation.install()
