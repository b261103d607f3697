"""The commonest calls on `plain` buffers, which go to the ring with no further check in Python.

Whatever is wrong with the arrays, the ring refuses on all ranks with nothing written, and the route
then goes on. A nonblocking call begins here only if compiled code takes it as it is. A Python call
costs a fifth of a small collective, so each signature has a function that is written out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI
from numpy import ndarray

from ..collectives import COLLECTIVES, Collective
from ..transport.cores import MISS
from .arrays import ARITHMETIC, own_block, refuse_counts
from .calls import ON_ARRAYS, Method
from .nonblocking import start
from .plain import flat, operand, packed
from .route import DISAGREEMENTS, beginners, direct, route_of, routes

IN_PLACE, SUM, Request = MPI.IN_PLACE, MPI.SUM, MPI.Request
_RING_NAMES = {"Bcast": "broadcast", "Reduce_scatter_block": "reduce_scatter"}
_mpi_barrier = ON_ARRAYS["Barrier"].on_mpi
Shortcut = Callable[..., Any]


class _Form(NamedTuple):
    """A collective's blocking or nonblocking form."""

    collective: Collective
    runners: dict[int, Callable[..., Any]]
    blocks: bool
    go_on: Callable[..., Any]
    """(comm, what the runner gave or raised, *arguments): all that is no shortcut."""


def _form(name: str, blocks: bool) -> _Form:
    method: Method = ON_ARRAYS[name]

    def go_on(comm: Any, found: Any, *arguments: Any) -> Any:
        route = routes.get(comm.handle) or route_of(comm)
        if found is MISS:
            return route.run(method, arguments) if blocks else start(route, method, arguments)
        if blocks:
            return route.recover(method, arguments, found)
        if isinstance(found, Exception):
            raise found
        return start(route, method, arguments, found)

    collective = COLLECTIVES[_RING_NAMES.get(name, name.lower())]
    return _Form(collective, (direct if blocks else beginners)[name], blocks, go_on)


def _broadcasting(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    def method(self: Any, buf: Any, root: int = 0) -> Any:
        x = buf if type(buf) is ndarray and buf.ndim == 1 else flat(buf)
        if x is None or not x.flags.writeable:
            return go_on(self, MISS, buf, root)
        try:
            found = runners[self.handle](collective, x, x, None, root)
        except DISAGREEMENTS as error:
            return go_on(self, error, buf, root)
        if blocks and found is not MISS:
            return None
        return found if type(found) is Request else go_on(self, found, buf, root)

    return method


def _reducing(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    axis, is_exclusive = 0 if collective.splits else None, collective.prefix == 0

    def method(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> Any:
        name = "sum" if op is SUM else ARITHMETIC.get(id(op))
        out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else flat(recvbuf)
        if type(x := sendbuf) is not ndarray or x.ndim != 1:
            x = operand(x, out) if axis is None else flat(x, self)
        if name is None or x is None or out is None:
            return go_on(self, MISS, sendbuf, recvbuf, op)
        if is_exclusive and self.rank == 0:
            out = None
        try:
            found = runners[self.handle](collective, x, out, name, None, axis)
        except DISAGREEMENTS as error:
            return go_on(self, error, sendbuf, recvbuf, op)
        if blocks and found is not MISS:
            return None
        return found if type(found) is Request else go_on(self, found, sendbuf, recvbuf, op)

    return method


def _reducing_to_root(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    def method(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM, root: int = 0) -> Any:
        name, is_root = "sum" if op is SUM else ARITHMETIC.get(id(op)), root == self.rank
        out = flat(recvbuf) if is_root else None
        x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else operand(sendbuf, out)
        if name is None or x is None or (is_root and out is None):
            return go_on(self, MISS, sendbuf, recvbuf, op, root)
        try:
            found = runners[self.handle](collective, x, out, name, root)
        except DISAGREEMENTS as error:
            return go_on(self, error, sendbuf, recvbuf, op, root)
        if blocks and found is not MISS:
            return None
        return found if type(found) is Request else go_on(self, found, sendbuf, recvbuf, op, root)

    return method


def _moving(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    concat_axis = 0 if collective.splits else None

    def method(self: Any, sendbuf: Any, recvbuf: Any) -> Any:
        is_plain = type(recvbuf) is ndarray and recvbuf.ndim == 1
        out, x = recvbuf if is_plain else flat(recvbuf, self), sendbuf
        if x is IN_PLACE and out is not None:
            x = own_block(self, out) if concat_axis is None else out
        elif type(x) is not ndarray or x.ndim != 1:
            x = flat(x, None if concat_axis is None else self)
        if x is None or out is None:
            return go_on(self, MISS, sendbuf, recvbuf)
        try:
            found = runners[self.handle](collective, x, out, None, None, 0, concat_axis)
        except DISAGREEMENTS as error:
            return go_on(self, error, sendbuf, recvbuf)
        if blocks and found is not MISS:
            return None
        return found if type(found) is Request else go_on(self, found, sendbuf, recvbuf)

    return method


def _moving_by_root(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    gathers = collective.to_root

    def method(self: Any, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        is_root = root == self.rank
        if gathers:
            x, out = flat(sendbuf), flat(recvbuf, self) if is_root else None
        else:
            x, out = flat(sendbuf, self) if is_root else None, flat(recvbuf)
        if (x is None or out is None) if is_root else x is out:
            return go_on(self, MISS, sendbuf, recvbuf, root)
        try:
            found = runners[self.handle](collective, x, out, None, root, 0)
        except DISAGREEMENTS as error:
            return go_on(self, error, sendbuf, recvbuf, root)
        if blocks and found is not MISS:
            return None
        return found if type(found) is Request else go_on(self, found, sendbuf, recvbuf, root)

    return method


def _moving_unevenly(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    concat_axis = 0 if collective.splits else None

    def method(self: Any, sendbuf: Any, recvbuf: Any) -> Any:
        if (run := runners.get(self.handle)) is None:
            return go_on(self, MISS, sendbuf, recvbuf)
        size = self.size
        sent = (flat(sendbuf), None) if concat_axis is None else packed(sendbuf, size)
        if sent is None or sent[0] is None or (room := packed(recvbuf, size)) is None:
            return go_on(self, MISS, sendbuf, recvbuf)
        try:
            found = run(
                collective, sent[0], room[0], None, None, 0, concat_axis, None, sent[1], True
            )
        except DISAGREEMENTS as error:
            return go_on(self, error, sendbuf, recvbuf)
        return None if found[1] == room[1] else refuse_counts(self, room[1], found[1])

    return method


def _moving_unevenly_by_root(collective: Collective, runners: Any, _: bool, go_on: Any) -> Shortcut:
    gathers = collective.to_root

    def method(self: Any, sendbuf: Any, recvbuf: Any, root: int = 0) -> Any:
        run, own = runners.get(self.handle), flat(sendbuf if gathers else recvbuf)
        if run is None or own is None:
            return go_on(self, MISS, sendbuf, recvbuf, root)
        is_root = root == self.rank
        whole: Any = packed(recvbuf if gathers else sendbuf, self.size) if is_root else (None, None)
        if whole is None:
            return go_on(self, MISS, sendbuf, recvbuf, root)
        try:
            if not gathers:
                run(collective, whole[0], own, None, root, 0, None, None, whole[1])
                return None
            _, counts = run(collective, own, whole[0], None, root, 0, None, None, None, True)
        except DISAGREEMENTS as error:
            return go_on(self, error, sendbuf, recvbuf, root)
        return refuse_counts(self, whole[1], counts) if is_root and counts != whole[1] else None

    return method


def _meeting(collective: Collective, runners: Any, blocks: bool, go_on: Any) -> Shortcut:
    def begin(self: Any) -> Any:
        found = runners[self.handle](collective)
        return found if type(found) is Request else go_on(self, found)

    def meet(self: Any) -> None:
        try:
            found = runners[self.handle](collective)
        except DISAGREEMENTS as error:
            found = go_on(self, error)
        if found is MISS:
            go_on(self, MISS)
            if route_of(self).refusal:
                return
        # MPI's also takes in what was sent before it, which programs that then test once need.
        _mpi_barrier(self)

    return meet if blocks else begin


def make_shortcuts() -> dict[str, Shortcut]:
    """By the name of the method that each stands in for."""
    found = {"barrier": _meeting(*_form("Barrier", True))}
    for make, names in {
        _meeting: "Barrier",
        _broadcasting: "Bcast",
        _reducing: "Allreduce Scan Exscan Reduce_scatter_block",
        _reducing_to_root: "Reduce",
        _moving: "Allgather Alltoall",
        _moving_by_root: "Gather Scatter",
        _moving_unevenly: "Allgatherv Alltoallv",
        _moving_unevenly_by_root: "Gatherv Scatterv",
    }.items():
        for name in names.split():
            found[name] = make(*_form(name, True))
            if not name.endswith("v"):  # Those take two meetings, and so are always queued.
                found[ON_ARRAYS[name].nonblocking] = make(*_form(name, False))
    return found
