"""The lower-case collectives, with mpi4py's pickler, its copies and its order of reduction.

Each is written out, as a shared wrapper would take as long as the ring does.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from mpi4py import MPI, rc

from ..collectives import ALLGATHERV, Collective
from ..communicator import Communicator
from ..dispatch.objects import (
    ALLGATHER_OBJECT,
    ALLTOALL_OBJECT,
    BROADCAST_OBJECT,
    GATHER_OBJECT,
    SCATTER_OBJECT,
)
from ..reductions import in_pairs
from .arrays import OPERATOR_NAMES, as_root
from .calls import ON_OBJECTS
from .operands import dump_operand, load_operand
from .route import DISAGREEMENTS, route_of, turns

_MOST_BYTES = 1 << 18
"""A reduction gives every rank all the operands, unless they could add up to more than this."""
_TOO_LARGE = "the objects are large, or mpi4py.rc.fast_reduce is off"

_NO_ROOT = object()
_dumps, _loads, _Op = MPI.pickle.dumps, MPI.pickle.loads, MPI.Op


def bcast(self: Any, obj: Any, root: int = 0) -> Any:
    if (turn := turns["bcast"].get(self.handle) or route_of(self).turn("bcast")) is None:
        return _leave(self, None, "bcast", obj, root)
    ring, lock, carry = turn
    root = as_root(ring, root)
    data = _dumps(obj) if root == ring.rank else b""
    try:
        with lock:
            pickles = carry(BROADCAST_OBJECT, data, root, None)
    except DISAGREEMENTS as error:
        return _recover(self, error, "bcast", obj, root)
    return _loads(data or pickles[root])


def gather(self: Any, sendobj: Any, root: int = 0) -> Any:
    if (turn := turns["gather"].get(self.handle) or route_of(self).turn("gather")) is None:
        return _leave(self, None, "gather", sendobj, root)
    ring, lock, carry = turn
    root, data = as_root(ring, root), _dumps(sendobj)
    try:
        with lock:
            pickles = carry(GATHER_OBJECT, data, root, None)
    except DISAGREEMENTS as error:
        return _recover(self, error, "gather", sendobj, root)
    return pickles and [*map(_loads, pickles)]


def allgather(self: Any, sendobj: Any) -> Any:
    if (turn := turns["allgather"].get(self.handle) or route_of(self).turn("allgather")) is None:
        return _leave(self, None, "allgather", sendobj)
    (_, lock, carry), data = turn, _dumps(sendobj)
    try:
        with lock:
            pickles = carry(ALLGATHER_OBJECT, data, None, None)
    except DISAGREEMENTS as error:
        return _recover(self, error, "allgather", sendobj)
    return [*map(_loads, pickles)]


def scatter(self: Any, sendobj: Any, root: int = 0) -> Any:
    if (turn := turns["scatter"].get(self.handle) or route_of(self).turn("scatter")) is None:
        return _leave(self, None, "scatter", sendobj, root)
    ring, lock, carry = turn
    root = as_root(ring, root)
    data, counts = _dump_all(ring.size, sendobj) if root == ring.rank else (b"", None)
    try:
        with lock:
            pickles = carry(SCATTER_OBJECT, data, root, counts)
    except DISAGREEMENTS as error:
        return _recover(self, error, "scatter", sendobj, root)
    return _loads(pickles[root])


def alltoall(self: Any, sendobj: Any) -> Any:
    if (turn := turns["alltoall"].get(self.handle) or route_of(self).turn("alltoall")) is None:
        return _leave(self, None, "alltoall", sendobj)
    ring, lock, carry = turn
    data, counts = _dump_all(ring.size, sendobj)
    try:
        with lock:
            pickles = carry(ALLTOALL_OBJECT, data, None, counts)
    except DISAGREEMENTS as error:
        return _recover(self, error, "alltoall", sendobj)
    return [*map(_loads, pickles)]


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


def _dump_all(size: int, objs: Iterable[Any] | None) -> tuple[bytes, list[int]]:
    pickles = [*map(_dumps, [None] * size if objs is None else objs)]
    if len(pickles) != size:
        raise ValueError(f"expecting {size} items, got {len(pickles)}")
    return b"".join(pickles), [*map(len, pickles)]


@lru_cache(maxsize=256)
def _gathering(*subject: Any) -> Collective:
    """A step that meets only that of the same call, operator and root."""
    return ALLGATHERV.step_of(" ".join(map(str, subject)), private=True)


def _reduce(
    comm: Any, name: str, finish: Callable[..., Any], obj: Any, op: Any, root: Any = _NO_ROOT
) -> Any:
    """Give each rank all ranks' operands, and then call `finish(ring, operands, op, root)`."""
    arguments = (obj, op) if root is _NO_ROOT else (obj, op, root)
    if (turn := turns[name].get(comm.handle) or route_of(comm).turn(name)) is None:
        return _leave(comm, None, name, *arguments)
    ring, lock, carry = turn
    root = None if root is _NO_ROOT else as_root(ring, root)
    step = _gathering(name, OPERATOR_NAMES.get(op.handle) if type(op) is _Op else None, root)
    data = dump_operand(obj, _MOST_BYTES // ring.size) if rc.fast_reduce else b""
    try:
        with lock:
            operands = carry(step, data, None, None)
    except DISAGREEMENTS as error:
        return _recover(comm, error, name, *(arguments if root is None else (obj, op, root)))
    if not all(operands):
        return _leave(comm, _TOO_LARGE, name, *arguments)
    return finish(ring, operands, op, root)


def _total_for_all(ring: Communicator, operands: list[bytes], op: Any, _: None) -> Any:
    if type(op) is _Op and op.handle in OPERATOR_NAMES:
        return _fold(operands, op)
    # The program's function need not give the same on every rank.
    return _loads(ring.broadcast_object(None if ring.rank else _dumps(_fold(operands, op))))


def _total_for_root(ring: Communicator, operands: list[bytes], op: Any, root: int) -> Any:
    return _fold(operands, op) if root == ring.rank else None


def _inclusive(ring: Communicator, operands: list[bytes], op: Any, _: None) -> Any:
    return _prefix(operands[: ring.rank + 1], op, True)


def _exclusive(ring: Communicator, operands: list[bytes], op: Any, _: None) -> Any:
    return _prefix(operands[: ring.rank + 1], op, False)


def _fold(operands: list[bytes], op: Any) -> Any:
    """The pairwise order, which is also mpi4py's."""
    if len(operands) == 2:  # It takes half the time.
        return op(load_operand(operands[0]), load_operand(operands[1]))
    return in_pairs(op, [*map(load_operand, operands)])


def _prefix(operands: list[bytes], op: Any, inclusive: bool) -> Any:
    """As mpi4py's recursive doubling: ever larger groups of lower ranks join from the left."""
    found, end = [load_operand(operands[-1])] if inclusive else [], len(operands) - 1
    while end:
        start = end & (end - 1)
        group = _fold(operands[start:end], op)
        found, end = [op(group, found[0]) if found else group], start
    return found[0] if found else None
