"""The methods that stand in for the collectives of mpi4py's communicators."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from ..transport.cores import MISS, miss
from . import nonblocking, objects
from .calls import NONBLOCKING, ON_ARRAYS, ON_OBJECTS, Method
from .route import DISAGREEMENTS, beginners, close_route, direct, route_of
from .shortcuts import Runners

_DEFAULTS = {"op": "=MPI.SUM", "root": "=0", "recvcounts": "=None"}
# Compiled from text, as dataclasses are: binding *args by hand would cost more than the call.
_SOURCE = """
def method(self, {parameters}):
    try:
        found = runners.get(self.handle, miss)({arguments})
    except DISAGREEMENTS as error:
        return go_on(self, error, {arguments})
    if found is None or type(found) is Request:
        return found
    return on_mpi(self, {arguments}) if type(found) is str else go_on(self, found, {arguments})
"""


def _make_methods() -> dict[str, Callable[..., Any]]:
    methods = {name: getattr(objects, name) for name in ON_OBJECTS}
    for name, each in ON_ARRAYS.items():
        methods[name] = _method(each, direct[name], partial(_go_on, each))
        later = NONBLOCKING[name]
        methods[later.name] = _method(later, beginners[name], partial(_go_on_later, each))
    barrier = ON_ARRAYS["Barrier"]
    methods["barrier"] = _method(barrier, direct["Barrier"], partial(_go_on, barrier))
    methods |= {name: _closing(getattr(MPI.Comm, name)) for name in ("Free", "Disconnect")}
    for name, function in methods.items():
        function.__name__, function.__qualname__ = name, f"Comm.{name}"
        function.__code__ = function.__code__.replace(co_name=name)
        function.__doc__ = getattr(MPI.Intracomm, name).__doc__
    return methods


def _method(method: Method, runners: Runners, go_on: Callable[..., Any]) -> Any:
    """A function with mpi4py's signature. `go_on` gets what the runner left, and the arguments."""
    parameters = ", ".join(name + _DEFAULTS.get(name, "") for name in method.parameters)
    source = _SOURCE.format(parameters=parameters, arguments=", ".join(method.parameters))
    names = {"runners": runners, "go_on": go_on, "on_mpi": method.on_mpi, "miss": miss}
    names |= {"MPI": MPI, "Request": MPI.Request, "DISAGREEMENTS": DISAGREEMENTS}
    exec(compile(source, "<mpicoll.mpi>", "exec"), names)
    return names.pop("method")


def _go_on(method: Method, comm: Any, found: Any, *arguments: Any) -> None:
    route = route_of(comm)
    if found is MISS:
        route.run(method, arguments)
    else:
        route.recover(method, arguments, found)
    if method.name == "Barrier" and not route.refusal:  # See `shortcuts.ALSO_ON_MPI`.
        method.on_mpi(comm)


def _go_on_later(method: Method, comm: Any, found: Any, *arguments: Any) -> Any:
    route = route_of(comm)
    if found is MISS:
        return nonblocking.start(route, method, arguments)
    if isinstance(found, Exception):
        raise found
    request = nonblocking.queue(route, method, arguments, partial(route.conclude, method, found))
    if type(found) is not tuple:
        request._begun = found
    return request


def _closing(free: Callable[[Any], None]) -> Callable[[Any], None]:
    def close_and_free(self: Any) -> None:
        close_route(self)
        free(self)

    return close_and_free


METHODS = _make_methods()
"""The replacement of each collective, by its name."""
