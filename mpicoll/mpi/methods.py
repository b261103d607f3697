"""The methods that stand in for the collectives of mpi4py's communicators."""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from . import nonblocking, objects, shortcuts
from .calls import ON_ARRAYS, ON_OBJECTS, Method
from .route import Route, close_route, route_of, routes

_DEFAULTS = {"op": "=MPI.SUM", "root": "=0", "recvcounts": "=None"}


def _make_methods() -> dict[str, Callable[..., Any]]:
    methods = {name: _forward(each, Route.run) for name, each in ON_ARRAYS.items()}
    methods |= {name: getattr(objects, name) for name in ON_OBJECTS}
    for method in ON_ARRAYS.values():
        methods[method.nonblocking] = _forward(method, nonblocking.start)
    methods |= shortcuts.make_shortcuts()
    methods |= {name: _closing(getattr(MPI.Comm, name)) for name in ("Free", "Disconnect")}
    for name, function in methods.items():
        function.__name__, function.__qualname__ = name, f"Comm.{name}"
        function.__code__ = function.__code__.replace(co_name=name)
        function.__doc__ = getattr(MPI.Intracomm, name).__doc__
    return methods


def _forward(method: Method, target: Callable[..., Any]) -> Any:
    """A function with mpi4py's signature, that calls `target(route, method, arguments)`."""
    parameters = "".join(f", {name}{_DEFAULTS.get(name, '')}" for name in method.parameters)
    arguments = "".join(f"{name}, " for name in method.parameters)
    route = "routes.get(self.handle) or route_of(self)"
    # Compiled from text, as dataclasses are: binding *args by hand would cost more than the call.
    source = f"lambda self{parameters}: target({route}, method, ({arguments}))"
    names = {"target": target, "method": method, "routes": routes, "route_of": route_of, "MPI": MPI}
    return eval(compile(source, "<mpicoll.mpi>", "eval"), names)


def _closing(free: Callable[[Any], None]) -> Callable[[Any], None]:
    def close_and_free(self: Any) -> None:
        close_route(self)
        free(self)

    return close_and_free


METHODS = _make_methods()
"""The replacement of each collective, by its name."""
