"""Subclasses of mpi4py's communicators, which hand their wrapping on to those made from them."""

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from .methods import METHODS


class Intracomm(MPI.Intracomm):
    """An intracommunicator whose collectives run on mpicoll."""


class Cartcomm(Intracomm, MPI.Cartcomm):
    """The same, with a Cartesian topology."""


class Graphcomm(Intracomm, MPI.Graphcomm):
    """The same, with a graph topology."""


class Distgraphcomm(Intracomm, MPI.Distgraphcomm):
    """The same, with a distributed graph topology."""


class Intercomm(MPI.Intercomm):
    """An intercommunicator. MPI runs its collectives, but `Merge` gives a wrapped communicator."""


_CLASSES = {
    MPI.Cartcomm: Cartcomm,
    MPI.Graphcomm: Graphcomm,
    MPI.Distgraphcomm: Distgraphcomm,
    MPI.Intracomm: Intracomm,
    MPI.Intercomm: Intercomm,
}
_CONSTRUCTORS = {
    Intracomm: """Create Split Split_type Shrink Create_group Create_cart Create_graph
        Create_dist_graph Create_dist_graph_adjacent Create_intercomm""",
    Cartcomm: "Sub",
    Intercomm: "Create Split Split_type Shrink Merge",
}
"""Dup, Idup and Clone keep the class by themselves."""


def wrap(comm: Any) -> Any:
    if ours := _CLASSES.get(type(comm)):
        return ours(comm)
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"wrap: expected an mpi4py communicator, got {type(comm).__name__}")
    if isinstance(comm, Intracomm | Intercomm):
        return comm
    if type(comm) is MPI.Comm and comm:
        comm = MPI.Comm.fromhandle(comm.handle)
    return next((ours(comm) for base, ours in _CLASSES.items() if isinstance(comm, base)), comm)


def _wrapping(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrap(make(*args, **kwargs))

    return method


for _name, _method in METHODS.items():
    setattr(Intracomm, _name, _method)
for _class, _names in _CONSTRUCTORS.items():
    for _name in _names.split():
        setattr(_class, _name, _wrapping(getattr(_class, _name)))
