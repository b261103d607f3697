"""Nonblocking collectives: work on the ring's stream, behind a request of MPI's.

The request is a receive, which this process answers when the work ends. A failure sends
more than it can take. Generalised requests would not do: MPICH's Waitall aborts on them.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ..dispatch.work import first_to_end
from . import extensions
from .arrays import REDUCTIONS
from .buffers import DTYPES, SEQUENCES
from .calls import NONBLOCKING, Method
from .requests import CollectiveRequest
from .route import INVALID, Route, routes
from .starter import IS_UNSAFE, Starter

_ROOM, _SUCCESS, _FAILURE = bytearray(1), b"", bytes(64)
_SHAREABLE = {int, MPI.Op, np.ndarray, type(None), type(MPI.IN_PLACE)}
_MOST_BYTES_AT_ONCE = 8 << 20
"""MPI would not overlap such a call with the program either, and has no queue to pay for."""
_numbers = itertools.count()


def start(route: Route, method: Method, arguments: tuple[Any, ...]) -> Any:
    """Begin the nonblocking form of `method`, and return its request.

    It waits for other ranks only beside an extension, for `extensions.PATIENCE` at a time.
    """
    reason = _seen_by_all(route, method, arguments)
    if reason or (call := route.prepare(method, arguments)) is INVALID:
        return route.leave(NONBLOCKING[method.name], arguments, reason or INVALID, route.mpi)
    if route.spare is None:
        route.starter = Starter(route)
    if route.posts_at_once or _begins_to_post(route, method, arguments):
        return route.leave(NONBLOCKING[method.name], arguments, extensions.LOADED, route.spare)
    if route.begin is None:
        allow_begin(route)
    route.offer_beginner(method)
    return queue(route, method, arguments, lambda given: route.carry_out(method, given, call, True))


def queue(
    route: Route, method: Method, arguments: tuple[Any, ...], run: Callable[[Any], object]
) -> Any:
    """The request for `run(arguments)`, which happens in the background."""
    datatypes: list[Any] = []
    if "recvcounts" in method.parameters or not _SHAREABLE.issuperset(map(type, arguments)):
        # MPI may yet get the call, after the program has changed its counts or freed its datatypes.
        arguments = tuple(
            [
                (_freeze_buffer if name.endswith("buf") else _freeze)(each, datatypes)
                for name, each in zip(method.parameters, arguments, strict=True)
            ]
        )
    errors: list[Exception] = []
    myself, most_tags = _myself()
    number, starter = next(_numbers), route.starter
    tag = number % most_tags

    def announce() -> None:
        for datatype in datatypes:
            datatype.free()
        myself.Send(_FAILURE if errors else _SUCCESS, 0, tag)

    def job() -> None:
        try:
            if starter is not None and starter.error is not None:
                raise starter.error
            run(arguments)
        except Exception as error:
            errors.append(error)
        finally:
            if starter is None:
                announce()

    request = CollectiveRequest(myself.Irecv(_ROOM, 0, tag))
    request._number, request._errors = number, errors
    if starter is not None:
        starter.submit(job, announce)
    else:
        assert route.ring is not None
        request._work = route.ring._stream.submit(job, None, True)
    return request


def _begins_to_post(route: Route, method: Method, arguments: tuple[Any, ...]) -> bool:
    """Whether from now on MPI gets the calls at once. Those that are queued must go first."""
    if route.starter is not None:
        if not route.starter.is_idle or route.starter.error is not None:
            return False
        if route.ring is not None:
            route.join_starter()
    if route.ring is not None:
        if not (route.is_beside_extension or extensions.any_loaded()):
            return False
        last = route.ring._stream._last()
        if last and not first_to_end([last], extensions.PATIENCE):
            return False
        if not route.is_beside_extension:
            route.stand_aside(method, arguments)
    route.posts_at_once = route.is_beside_extension
    return route.posts_at_once


def allow_begin(route: Route) -> None:
    """Let small calls skip `start`, until an import that may be an extension's."""
    if route.starter is None and route.ring is not None and not route.is_beside_extension:
        _watch_imports()
        if not extensions.any_loaded():
            receive, nobody = _myself()[0].Irecv, MPI.PROC_NULL
            route.begin = route.ring._beginner(lambda _: receive(None, nobody), _MOST_BYTES_AT_ONCE)


@functools.cache
def _watch_imports() -> None:
    def on_import() -> None:
        for route in tuple(routes.values()):
            if route.begin is not None:
                route.forget_begin()

    sys.meta_path.insert(0, extensions.ImportWatch(on_import))


@functools.cache
def _myself() -> tuple[Any, int]:
    """A private communicator of this process alone, and how many tags it has."""
    comm = MPI.COMM_SELF.Split()
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    return comm, MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 1


def _seen_by_all(route: Route, method: Method, arguments: tuple[Any, ...]) -> str | None:
    """Why MPI is to run the call, if no rank can think otherwise."""
    if route.starter is None and route.refusal:  # The starter's refusal comes at any moment.
        return route.refusal
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        return "MPI was started below THREAD_MULTIPLE"
    if IS_UNSAFE and route.ring is None:
        return "on Open MPI a communicator gets its ring only in a blocking collective"
    if reason := extensions.installed():
        return reason
    if method.op_at and getattr(arguments[method.op_at], "handle", None) not in REDUCTIONS:
        return "mpicoll lacks the operator"
    return None


def _freeze_buffer(spec: Any, datatypes: list[Any]) -> Any:
    """A copy of a buffer specification that shares only the buffer with it."""
    if not (isinstance(spec, SEQUENCES) and spec):
        return spec
    return [spec[0], *[_freeze(each, datatypes) for each in spec[1:]]]


def _freeze(value: Any, datatypes: list[Any]) -> Any:
    """A copy of counts, displacements or datatypes."""
    if isinstance(value, MPI.Datatype):
        if value.handle not in DTYPES and value and not value.is_predefined:
            datatypes.append(value := value.Dup())
    elif isinstance(value, SEQUENCES):
        is_plain = set(map(type, value)) == {int}
        items = list(value) if is_plain else [_freeze(each, datatypes) for each in value]
        return items if isinstance(value, list) else tuple(items)
    elif isinstance(value, dict):
        return value.copy()
    elif hasattr(value, "__len__") and not isinstance(value, str):
        return np.array(value).tolist()
    return value
