"""Subclasses of mpi4py's communicators, which hand their wrapping on to those made from them."""

import copyreg
import ctypes
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .collectives import Collectives
from .route import close_route

_PREDEFINED = {name: getattr(MPI, name) for name in ("COMM_WORLD", "COMM_SELF")}


class Wrapper:
    """What intracommunicators and intercommunicators have in common."""

    def __reduce__(self: Any) -> Any:
        for name, original in _PREDEFINED.items():
            if self == original:
                return pkgutil.resolve_name, (f"mpi4py.MPI:{name}",)
        return MPI.Comm.__reduce__(self)

    def Free(self: Any) -> None:
        """Free the communicator, and its ring."""
        close_route(self)
        MPI.Comm.Free(self)

    def Disconnect(self: Any) -> None:
        """Disconnect from the communicator, and free its ring."""
        close_route(self)
        MPI.Comm.Disconnect(self)

    def free(self: Any) -> None:
        """Call `Free` if not null or predefined."""
        if self not in _PREDEFINED.values():
            MPI.Comm.free(self)

    @classmethod
    def fromhandle(cls, handle: int) -> Any:
        """Create object from MPI handle."""
        return wrap(MPI.Comm.fromhandle(handle))


class Intracomm(Collectives, Wrapper, MPI.Intracomm):
    """An intracommunicator whose collectives run on mpicoll."""


class Cartcomm(Intracomm, MPI.Cartcomm):
    """The same, with a Cartesian topology."""


class Graphcomm(Intracomm, MPI.Graphcomm):
    """The same, with a graph topology."""


class Distgraphcomm(Intracomm, MPI.Distgraphcomm):
    """The same, with a distributed graph topology."""


class Intercomm(Wrapper, MPI.Intercomm):
    """An intercommunicator. MPI runs its collectives."""

    def Merge(self, high: bool = False) -> Any:
        """Merge the two groups into one intracommunicator."""
        merged = super().Merge(high)
        group, world = merged.Get_group(), MPI.COMM_WORLD.Get_group()
        strangers = MPI.UNDEFINED in group.Translate_ranks(None, world)
        group.Free()
        world.Free()
        # The processes of another job need not be running mpicoll.
        return merged if strangers else wrap(merged)


_CLASSES = {
    MPI.Cartcomm: Cartcomm,
    MPI.Graphcomm: Graphcomm,
    MPI.Distgraphcomm: Distgraphcomm,
    MPI.Intracomm: Intracomm,
    MPI.Intercomm: Intercomm,
}


def wrap(comm: Any) -> Any:
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"wrap: expected an mpi4py communicator, got {type(comm).__name__}")
    if isinstance(comm, Wrapper):
        return comm
    if type(comm) is MPI.Comm and comm:
        comm = MPI.Comm.fromhandle(comm.handle)
    return next((ours(comm) for base, ours in _CLASSES.items() if isinstance(comm, base)), comm)


def replace_predefined() -> None:
    for name, original in _PREDEFINED.items():
        if not isinstance(getattr(MPI, name), Wrapper):
            # Intracomm(original) would ask MPI about the handle, and MPI may not have started.
            comm = Intracomm()
            ctypes.memmove(MPI._addressof(comm), MPI._addressof(original), MPI._sizeof(MPI.Comm))
            setattr(MPI, name, comm if comm == original else Intracomm(original))
    # Copies of the originals are pickled by way of them, and they by names that are now ours.
    copyreg.pickle(MPI.Intracomm, _reduce_plain)


def _reduce_plain(comm: Any) -> Any:
    is_original = any(comm is original for original in _PREDEFINED.values())
    return Wrapper.__reduce__(comm) if is_original else comm.__reduce__()


def _wrapping(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrap(make(*args, **kwargs))

    return method


# Dup, Idup and Clone keep the class by themselves.
for _class, _names in {
    Wrapper: "Create Split Split_type Shrink",
    Intracomm: """Create_group Create_cart Create_graph Create_dist_graph
        Create_dist_graph_adjacent Create_intercomm""",
    Cartcomm: "Sub",
}.items():
    for _name in _names.split():
        setattr(_class, _name, _wrapping(getattr(MPI.Cartcomm, _name)))
