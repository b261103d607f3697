"""The lower-case collectives, with mpi4py's pickler, its copies and its order of reduction.

Each is written out, as a shared wrapper would take as long as the ring does.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI, rc

from ..collectives import ALLGATHERV
from ..communicator import Communicator
from ..dispatch.objects import (
    ALLGATHER_OBJECT,
    ALLTOALL_OBJECT,
    BROADCAST_OBJECT,
    GATHER_OBJECT,
    SCATTER_OBJECT,
    load_each,
)
from ..errors import MismatchError
from ..reductions import in_pairs
from .arrays import OPERATOR_NAMES, as_root
from .buffers import BYTE, Array
from .calls import ON_OBJECTS
from .route import DISAGREEMENTS, route_of, turns

_MOST_BYTES = 1 << 18
"""A reduction gives every rank all the operands, unless they could add up to more than this."""
_TOO_LARGE = "the objects are large, or mpi4py.rc.fast_reduce is off"
_OPERANDS = ALLGATHERV.step_of("a reduction of objects", private=True)
_NO_BYTES = np.empty(0, BYTE)

_dumps, _loads, _frombuffer = MPI.pickle.dumps, MPI.pickle.loads, np.frombuffer


def bcast(self: Any, obj: Any, root: int = 0) -> Any:
    if (turn := turns["bcast"].get(self.handle) or route_of(self).turn("bcast")) is None:
        return _leave(self, None, "bcast", obj, root)
    ring, lock = turn
    root = as_root(ring, root)
    x = _frombuffer(_dumps(obj), BYTE) if root == ring.rank else _NO_BYTES
    try:
        with lock:
            data = ring._run_for_mpi(BROADCAST_OBJECT, x, None, None, root, 0)
    except DISAGREEMENTS as error:
        return _recover(self, error, "bcast", obj, root)
    return _loads(data.data)


def gather(self: Any, sendobj: Any, root: int = 0) -> Any:
    if (turn := turns["gather"].get(self.handle) or route_of(self).turn("gather")) is None:
        return _leave(self, None, "gather", sendobj, root)
    ring, lock = turn
    root = as_root(ring, root)
    x = _frombuffer(_dumps(sendobj), BYTE)
    try:
        with lock:
            data, lengths = ring._run_for_mpi(
                GATHER_OBJECT, x, None, None, root, 0, None, None, None, True
            )
    except DISAGREEMENTS as error:
        return _recover(self, error, "gather", sendobj, root)
    return load_each(data, lengths, _loads)


def allgather(self: Any, sendobj: Any) -> Any:
    if (turn := turns["allgather"].get(self.handle) or route_of(self).turn("allgather")) is None:
        return _leave(self, None, "allgather", sendobj)
    (ring, lock), x = turn, _frombuffer(_dumps(sendobj), BYTE)
    try:
        with lock:
            data, lengths = ring._run_for_mpi(
                ALLGATHER_OBJECT, x, None, None, None, 0, None, None, None, True
            )
    except DISAGREEMENTS as error:
        return _recover(self, error, "allgather", sendobj)
    return load_each(data, lengths, _loads)


def scatter(self: Any, sendobj: Any, root: int = 0) -> Any:
    if (turn := turns["scatter"].get(self.handle) or route_of(self).turn("scatter")) is None:
        return _leave(self, None, "scatter", sendobj, root)
    ring, lock = turn
    root = as_root(ring, root)
    x, counts = _dump_all(ring.size, sendobj) if root == ring.rank else (_NO_BYTES, None)
    try:
        with lock:
            data = ring._run_for_mpi(SCATTER_OBJECT, x, None, None, root, 0, None, None, counts)
    except DISAGREEMENTS as error:
        return _recover(self, error, "scatter", sendobj, root)
    return _loads(data.data)


def alltoall(self: Any, sendobj: Any) -> Any:
    if (turn := turns["alltoall"].get(self.handle) or route_of(self).turn("alltoall")) is None:
        return _leave(self, None, "alltoall", sendobj)
    ring, lock = turn
    x, counts = _dump_all(ring.size, sendobj)
    try:
        with lock:
            data, lengths = ring._run_for_mpi(
                ALLTOALL_OBJECT, x, None, None, None, 0, 0, None, counts, True
            )
    except DISAGREEMENTS as error:
        return _recover(self, error, "alltoall", sendobj)
    return load_each(data, lengths, _loads)


def allreduce(self: Any, sendobj: Any, op: Any = MPI.SUM) -> Any:
    return _reduce(self, "allreduce", _total_for_all, sendobj, op)


def reduce(self: Any, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Any:
    return _reduce(self, "reduce", _total_for_root, sendobj, op, root)


def scan(self: Any, sendobj: Any, op: Any = MPI.SUM) -> Any:
    return _reduce(self, "scan", _inclusive, sendobj, op)


def exscan(self: Any, sendobj: Any, op: Any = MPI.SUM) -> Any:
    return _reduce(self, "exscan", _exclusive, sendobj, op)


def _leave(comm: Any, reason: str | None, name: str, *arguments: Any) -> Any:
    route = route_of(comm)
    return route.leave(ON_OBJECTS[name], arguments, reason or route.refusal, route.mpi)


def _recover(comm: Any, error: Exception, name: str, *arguments: Any) -> Any:
    return route_of(comm).recover(ON_OBJECTS[name], arguments, error)


def _dump_all(size: int, objs: Iterable[Any] | None) -> tuple[Array, list[int]]:
    pickles = list(map(_dumps, [None] * size if objs is None else objs))
    if len(pickles) != size:
        raise ValueError(f"expecting {size} items, got {len(pickles)}")
    return _frombuffer(b"".join(pickles), BYTE), list(map(len, pickles))


def _reduce(comm: Any, name: str, finish: Callable[..., Any], obj: Any, op: Any, *root: int) -> Any:
    """Give each rank all ranks' pickles, and then call `finish(ring, pickles, op, *root)`."""
    if (turn := turns[name].get(comm.handle) or route_of(comm).turn(name)) is None:
        return _leave(comm, None, name, obj, op, *root)
    ring, lock = turn
    if root:
        root = (as_root(ring, *root),)
    operator = OPERATOR_NAMES.get(op.handle) if type(op) is MPI.Op else None
    label = f"{name} {root[0] if root else ''} {operator}.".encode()
    most, nbytes = _MOST_BYTES // ring.size, getattr(obj, "nbytes", None)
    own = _dumps(obj) if rc.fast_reduce and not (type(nbytes) is int and nbytes > most) else b""
    x = _frombuffer(label + own if len(own) <= most else label, BYTE)
    try:
        with lock:
            gathered, counts = ring._run_for_mpi(
                _OPERANDS, x, None, None, None, 0, None, None, None, True
            )
        data, pickles, start = gathered.tobytes(), [], 0
        for count in counts:
            if not data.startswith(label, start):
                raise MismatchError("the ranks differ in the call, its operator or its root")
            pickles.append(data[start + len(label) : (start := start + count)])
    except DISAGREEMENTS as error:
        return _recover(comm, error, name, obj, op, *root)
    if not all(pickles):
        return _leave(comm, _TOO_LARGE, name, obj, op, *root)
    return finish(ring, pickles, op, *root)


def _total_for_all(ring: Communicator, pickles: list[bytes], op: Any) -> Any:
    if type(op) is MPI.Op and op.handle in OPERATOR_NAMES:
        return _fold(pickles, op)
    # The program's function need not give the same on every rank.
    return _loads(ring.broadcast_object(None if ring.rank else _dumps(_fold(pickles, op))))


def _total_for_root(ring: Communicator, pickles: list[bytes], op: Any, root: int) -> Any:
    return _fold(pickles, op) if root == ring.rank else None


def _inclusive(ring: Communicator, pickles: list[bytes], op: Any) -> Any:
    return _prefix(pickles[: ring.rank + 1], op, True)


def _exclusive(ring: Communicator, pickles: list[bytes], op: Any) -> Any:
    return _prefix(pickles[: ring.rank + 1], op, False)


def _fold(pickles: list[bytes], op: Any) -> Any:
    """The pairwise order, which is also mpi4py's."""
    return in_pairs(op, list(map(_loads, pickles)))


def _prefix(pickles: list[bytes], op: Any, inclusive: bool) -> Any:
    """As mpi4py's recursive doubling: ever larger groups of lower ranks join from the left."""
    found, end = [_loads(pickles[-1])] if inclusive else [], len(pickles) - 1
    while end:
        start = end & (end - 1)
        group = _fold(pickles[start:end], op)
        found, end = [op(group, found[0]) if found else group], start
    return found[0] if found else None
