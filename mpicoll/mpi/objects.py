"""The lower-case collectives, with mpi4py's pickler, its copies and its order of reduction."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from mpi4py import MPI, rc

from ..communicator import Communicator
from ..errors import MismatchError
from .arrays import OPERATOR_NAMES, Place, Prepared, is_root
from .buffers import BYTE, OPAQUE, Array, Unsupported

_MOST_BYTES = 1 << 18
"""A reduction gives every rank all the operands, unless they could add up to more than this."""

_dumps, _loads = MPI.pickle.dumps, MPI.pickle.loads


def bcast(place: Place, obj: Any, root: int) -> Prepared:
    x = np.frombuffer(_dumps(obj) if is_root(place, root) else b"", BYTE)
    return _prepared(lambda ring: partial(_loads, ring._objects.broadcast_bytes(x, root).data))


def gather(place: Place, sendobj: Any, root: int) -> Prepared:
    wanted, x = is_root(place, root), np.frombuffer(_dumps(sendobj), OPAQUE)

    def step(ring: Communicator) -> Any:
        gathered = ring.gatherv(x, root=root, return_counts=True)
        return partial(_load_all, *gathered) if wanted else None

    return _prepared(step)


def allgather(place: Place, sendobj: Any) -> Prepared:
    x = np.frombuffer(_dumps(sendobj), OPAQUE)
    return _prepared(lambda ring: partial(_load_all, *ring.allgatherv(x, return_counts=True)))


def scatter(place: Place, sendobj: Any, root: int) -> Prepared:
    x, counts = _dump_all(place, sendobj) if is_root(place, root) else (None, None)
    return _prepared(lambda ring: partial(_loads, _bytes(ring.scatterv(x, counts, root=root))))


def alltoall(place: Place, sendobj: Any) -> Prepared:
    x, sent = _dump_all(place, sendobj)
    return _prepared(lambda ring: partial(_load_all, *ring.alltoallv(x, sent, return_counts=True)))


def allreduce(place: Place, sendobj: Any, op: Any) -> Prepared:
    def finish(ring: Communicator, pickles: list[bytes]) -> Any:
        if type(op) is MPI.Op and op.handle in OPERATOR_NAMES:
            return _fold(pickles, op)
        # The program's function need not give the same on every rank.
        return _loads(ring.broadcast_object(None if place.rank else _dumps(_fold(pickles, op))))

    return _reduction(place, sendobj, op, "allreduce", finish)


def reduce(place: Place, sendobj: Any, op: Any, root: int) -> Prepared:
    wanted = is_root(place, root)
    return _reduction(
        place, sendobj, op, f"reduce {root}", lambda _, each: _fold(each, op) if wanted else None
    )


def scan(place: Place, sendobj: Any, op: Any) -> Prepared:
    end = place.rank + 1
    return _reduction(place, sendobj, op, "scan", lambda _, each: _prefix(each[:end], op, True))


def exscan(place: Place, sendobj: Any, op: Any) -> Prepared:
    end = place.rank + 1
    return _reduction(place, sendobj, op, "exscan", lambda _, each: _prefix(each[:end], op, False))


def _prepared(step: Callable[[Communicator], Any]) -> Prepared:
    return step, BYTE, None, None


def _bytes(data: Array) -> memoryview:
    return data.view(BYTE).data


def _dump_all(place: Place, objs: Iterable[Any] | None) -> tuple[Array, list[int]]:
    pickles = list(map(_dumps, [None] * place.size if objs is None else objs))
    if len(pickles) != place.size:
        raise ValueError(f"expecting {place.size} items, got {len(pickles)}")
    return np.frombuffer(b"".join(pickles), OPAQUE), list(map(len, pickles))


def _load_all(data: Array, counts: list[int]) -> list[Any]:
    view = _bytes(data)
    return [_loads(view[start:end]) for start, end in pairwise(accumulate(counts, initial=0))]


def _reduction(place: Place, obj: Any, op: Any, name: str, finish: Callable[..., Any]) -> Prepared:
    """Give each rank all ranks' pickles, and then call `finish(ring, pickles)`."""
    if not rc.fast_reduce:
        raise Unsupported("mpi4py.rc.fast_reduce is off")
    label = f"{name} {OPERATOR_NAMES.get(op.handle) if type(op) is MPI.Op else None}.".encode()
    most, nbytes = _MOST_BYTES // place.size, getattr(obj, "nbytes", None)
    own = b"" if type(nbytes) is int and nbytes > most else _dumps(obj)
    # With a second axis, it cannot meet `allgather`.
    x = np.frombuffer(label + own if len(own) <= most else label, OPAQUE)[:, None]

    def step(ring: Communicator) -> Any:
        gathered, counts = ring.allgatherv(x, return_counts=True)
        data, pickles, start = gathered.tobytes(), [], 0
        for count in counts:
            if not data.startswith(label, start):
                raise MismatchError("the ranks differ in the call, its operator or its root")
            pickles.append(data[start + len(label) : (start := start + count)])
        if not all(pickles):
            raise Unsupported("the objects are large; mpi4py reduces them in the same order")
        return partial(finish, ring, pickles)

    return _prepared(step)


def _fold(pickles: list[bytes], op: Any) -> Any:
    """The pairwise order, which is also mpi4py's."""
    items = list(map(_loads, pickles))
    while len(items) > 1:
        items = [*map(op, items[::2], items[1::2]), *items[len(items) & ~1 :]]
    return items[0]


def _prefix(pickles: list[bytes], op: Any, inclusive: bool) -> Any:
    """As mpi4py's recursive doubling: ever larger groups of lower ranks join from the left."""
    found, end = [_loads(pickles[-1])] if inclusive else [], len(pickles) - 1
    while end:
        start = end & (end - 1)
        group = _fold(pickles[start:end], op)
        found, end = [op(group, found[0]) if found else group], start
    return found[0] if found else None
