"""The collective methods of a wrapped intracommunicator."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mpi4py import MPI

from . import nonblocking
from .calls import ON_ARRAYS, ON_OBJECTS, Method
from .route import Route, route_of

SUM = MPI.SUM


class Collectives:
    """Mixed into the subclasses of `MPI.Intracomm`."""

    @functools.cached_property
    def _route(self) -> Route:
        return route_of(self)

    def barrier(self) -> None:
        """Barrier synchronization."""
        self._route.run(ON_ARRAYS["Barrier"], ())


def _forward(method: Method, target: Callable[..., Any]) -> Callable[..., Any]:
    """A method with mpi4py's signature, that calls `target(route, method, arguments)`."""
    defaults = {"op": "=SUM", "root": "=0", "recvcounts": "=None"}
    parameters = "".join(f", {name}{defaults.get(name, '')}" for name in method.parameters)
    arguments = "".join(f"{name}, " for name in method.parameters)
    # Compiled from text, as dataclasses are: binding *args by hand would cost more than the call.
    source = f"lambda self{parameters}: target(self._route, method, ({arguments}))"
    return eval(source, {"target": target, "method": method, "SUM": SUM})


def _define(name: str, method: Method, target: Callable[..., Any]) -> None:
    function = _forward(method, target)
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    function.__doc__ = getattr(MPI.Intracomm, name).__doc__
    setattr(Collectives, name, function)


for _name, _method in (ON_ARRAYS | ON_OBJECTS).items():
    _define(_name, _method, Route.run)
for _name, _method in ON_ARRAYS.items():
    _name = f"I{_name.lower()}"
    _twin = replace(_method, name=_name, on_mpi=getattr(MPI.Intracomm, _name))
    _define(_name, _method, functools.partial(nonblocking.start, nonblocking=_twin))
