"""The commonest calls on whole NumPy arrays, which go to the ring with no check in Python.

Every Python call costs a tenth of a small collective, hence the repetition. Whatever is wrong with
the arrays, the ring refuses on all ranks with nothing written, and the route then goes on. A
nonblocking call begins here only if compiled code takes it as it is.
"""

from typing import Any

from mpi4py import MPI
from numpy import ndarray

from ..collectives import ALLGATHER, ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, REDUCE
from .arrays import ARITHMETIC, check_counts
from .buffers import DTYPES
from .calls import ON_ARRAYS
from .nonblocking import start
from .route import DISAGREEMENTS, beginners, direct, route_of, routes

IN_PLACE, SUM, Request = MPI.IN_PLACE, MPI.SUM, MPI.Request
_DTYPES_BY_ID = {
    id(each): DTYPES.get(each.handle) for each in vars(MPI).values() if type(each) is MPI.Datatype
}
_mpi_barrier = ON_ARRAYS["Barrier"].on_mpi


def Barrier(self: Any) -> None:
    if (ring := direct["Barrier"].get(self.handle)) is None:
        _run(self, "Barrier")
        if route_of(self).refusal:
            return
    else:
        try:
            ring.barrier()
        except DISAGREEMENTS as error:
            _recover(self, error, "Barrier")
    # MPI's also takes in what was sent before it, and programs that test once after it need that.
    _mpi_barrier(self)


def Bcast(self: Any, buf: Any, root: int = 0) -> None:
    ring = direct["Bcast"].get(self.handle)
    x = buf if type(buf) is ndarray and buf.ndim == 1 else _flat(buf)
    if ring is None or x is None or not x.flags.writeable:
        return _run(self, "Bcast", buf, root)
    try:
        ring.broadcast(x, root=root, out=x)
    except DISAGREEMENTS as error:
        _recover(self, error, "Bcast", buf, root)


def Allreduce(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
    ring, name = (
        direct["Allreduce"].get(self.handle),
        "sum" if op is SUM else ARITHMETIC.get(id(op)),
    )
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf, out)
    if ring is None or name is None or x is None or out is None:
        return _run(self, "Allreduce", sendbuf, recvbuf, op)
    try:
        ring.allreduce(x, name, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Allreduce", sendbuf, recvbuf, op)


def Reduce(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM, root: int = 0) -> None:
    ring, name = direct["Reduce"].get(self.handle), "sum" if op is SUM else ARITHMETIC.get(id(op))
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf, out)
    if ring is None or name is None or x is None or (out is None and root == ring.rank):
        return _run(self, "Reduce", sendbuf, recvbuf, op, root)
    try:
        ring.reduce(x, name, root=root, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Reduce", sendbuf, recvbuf, op, root)


def Scan(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
    ring, name = direct["Scan"].get(self.handle), "sum" if op is SUM else ARITHMETIC.get(id(op))
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf, out)
    if ring is None or name is None or x is None or out is None:
        return _run(self, "Scan", sendbuf, recvbuf, op)
    try:
        ring.scan(x, name, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Scan", sendbuf, recvbuf, op)


def Exscan(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
    ring, name = direct["Exscan"].get(self.handle), "sum" if op is SUM else ARITHMETIC.get(id(op))
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf, out)
    if ring is None or name is None or x is None or out is None:
        return _run(self, "Exscan", sendbuf, recvbuf, op)
    try:
        ring.exscan(x, name, out=out if ring.rank else None)
    except DISAGREEMENTS as error:
        _recover(self, error, "Exscan", sendbuf, recvbuf, op)


def Reduce_scatter_block(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
    ring, name = (
        direct["Reduce_scatter_block"].get(self.handle),
        "sum" if op is SUM else ARITHMETIC.get(id(op)),
    )
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf)
    if ring is None or name is None or x is None or out is None:
        return _run(self, "Reduce_scatter_block", sendbuf, recvbuf, op)
    try:
        ring.reduce_scatter(x, name, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Reduce_scatter_block", sendbuf, recvbuf, op)


def Allgather(self: Any, sendbuf: Any, recvbuf: Any) -> None:
    ring = direct["Allgather"].get(self.handle)
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf)
    if ring is None or x is None or out is None:
        return _run(self, "Allgather", sendbuf, recvbuf)
    try:
        ring.allgather(x, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Allgather", sendbuf, recvbuf)


def Gather(self: Any, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
    ring = direct["Gather"].get(self.handle)
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf)
    if ring is None or x is None or (out is None and root == ring.rank):
        return _run(self, "Gather", sendbuf, recvbuf, root)
    try:
        ring.gather(x, root=root, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Gather", sendbuf, recvbuf, root)


def Scatter(self: Any, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
    ring = direct["Scatter"].get(self.handle)
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = None if ring is None or root != ring.rank else _flat(sendbuf)
    if ring is None or out is None or (x is None and root == ring.rank):
        return _run(self, "Scatter", sendbuf, recvbuf, root)
    try:
        ring.scatter(x, root=root, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Scatter", sendbuf, recvbuf, root)


def Alltoall(self: Any, sendbuf: Any, recvbuf: Any) -> None:
    ring = direct["Alltoall"].get(self.handle)
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf, out)
    if ring is None or x is None or out is None:
        return _run(self, "Alltoall", sendbuf, recvbuf)
    try:
        ring.alltoall(x, out=out)
    except DISAGREEMENTS as error:
        _recover(self, error, "Alltoall", sendbuf, recvbuf)


def Allgatherv(self: Any, sendbuf: Any, recvbuf: Any) -> None:
    ring, x = direct["Allgatherv"].get(self.handle), _flat(sendbuf)
    if ring is None or x is None or (blocks := _packed(recvbuf, ring.size)) is None:
        return _run(self, "Allgatherv", sendbuf, recvbuf)
    try:
        _, counts = ring.allgatherv(x, out=blocks[0], return_counts=True)
    except DISAGREEMENTS as error:
        return _recover(self, error, "Allgatherv", sendbuf, recvbuf)
    check_counts(ring, blocks[1], counts)


def Alltoallv(self: Any, sendbuf: Any, recvbuf: Any) -> None:
    ring = direct["Alltoallv"].get(self.handle)
    sent = None if ring is None else _packed(sendbuf, ring.size)
    if ring is None or sent is None or (blocks := _packed(recvbuf, ring.size)) is None:
        return _run(self, "Alltoallv", sendbuf, recvbuf)
    try:
        _, counts = ring.alltoallv(sent[0], sent[1], out=blocks[0], return_counts=True)
    except DISAGREEMENTS as error:
        return _recover(self, error, "Alltoallv", sendbuf, recvbuf)
    check_counts(ring, blocks[1], counts)


def Ibarrier(self: Any) -> Any:
    begun = beginners["Barrier"][self.handle](BARRIER)
    return begun if type(begun) is Request else _start(self, begun, "Barrier")


def Ibcast(self: Any, buf: Any, root: int = 0) -> Any:
    x, begun = buf if type(buf) is ndarray and buf.ndim == 1 else _flat(buf), None
    if x is not None:
        begun = beginners["Bcast"][self.handle](BROADCAST, x, x, None, root)
    return begun if type(begun) is Request else _start(self, begun, "Bcast", buf, root)


def Iallreduce(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> Any:
    name, begun = "sum" if op is SUM else ARITHMETIC.get(id(op)), None
    out = recvbuf if type(recvbuf) is ndarray and recvbuf.ndim == 1 else _flat(recvbuf)
    x = sendbuf if type(sendbuf) is ndarray and sendbuf.ndim == 1 else _flat(sendbuf, out)
    if not (name is None or x is None or out is None):
        begun = beginners["Allreduce"][self.handle](ALLREDUCE, x, out, name)
    if type(begun) is Request:
        return begun
    return _start(self, begun, "Allreduce", sendbuf, recvbuf, op)


def Ireduce(self: Any, sendbuf: Any, recvbuf: Any, op: Any = SUM, root: int = 0) -> Any:
    name, begun = "sum" if op is SUM else ARITHMETIC.get(id(op)), None
    is_root = root == self.rank
    out = _flat(recvbuf) if is_root else None
    if not (name is None or (x := _flat(sendbuf, out)) is None or (is_root and out is None)):
        begun = beginners["Reduce"][self.handle](REDUCE, x, out, name, root)
    if type(begun) is Request:
        return begun
    return _start(self, begun, "Reduce", sendbuf, recvbuf, op, root)


def Iallgather(self: Any, sendbuf: Any, recvbuf: Any) -> Any:
    x, out, begun = _flat(sendbuf), _flat(recvbuf), None
    if x is not None and out is not None:
        begun = beginners["Allgather"][self.handle](ALLGATHER, x, out, None, None, 0)
    return begun if type(begun) is Request else _start(self, begun, "Allgather", sendbuf, recvbuf)


def Ialltoall(self: Any, sendbuf: Any, recvbuf: Any) -> Any:
    x, begun = _flat(sendbuf, out := _flat(recvbuf)), None
    if x is not None and out is not None:
        begun = beginners["Alltoall"][self.handle](ALLTOALL, x, out, None, None, 0, 0)
    return begun if type(begun) is Request else _start(self, begun, "Alltoall", sendbuf, recvbuf)


def barrier(self: Any) -> None:
    Barrier(self)


def _flat(spec: Any, in_place: Any = None) -> Any:
    """The array that `spec` names, if that is all of one, with its own datatype."""
    if type(spec) is list or type(spec) is tuple:
        if len(spec) != 2:
            return None
        spec, datatype = spec
        if type(spec) is not ndarray or _DTYPES_BY_ID.get(id(datatype)) is not spec.dtype:
            return None
    elif type(spec) is not ndarray:
        return in_place if spec is IN_PLACE else None
    return spec if spec.ndim == 1 else spec.ravel("K") if spec.flags.forc else None


def _packed(spec: Any, size: int) -> Any:
    """The array and counts of `[array, counts]`, with or without the array's own datatype."""
    if (type(spec) is not list and type(spec) is not tuple) or not 2 <= len(spec) <= 3:
        return None
    array, counts = spec[0], spec[1]
    if len(spec) == 3 or type(array) is not ndarray or array.ndim != 1:
        array = _flat(spec[::2] if len(spec) == 3 else array) if type(array) is ndarray else None
    if type(counts) is ndarray and counts.ndim == 1:
        counts = counts.tolist()
    if array is None or type(counts) is not list or len(counts) != size:
        return None
    total = sum(counts)
    if type(total) is not int or total > len(array):
        return None
    return array if total == len(array) else array[:total], counts


def _run(comm: Any, name: str, *arguments: Any) -> None:
    (routes.get(comm.handle) or route_of(comm)).run(ON_ARRAYS[name], arguments)


def _start(comm: Any, begun: Any, name: str, *arguments: Any) -> Any:
    return start(route_of(comm), ON_ARRAYS[name], arguments, begun)


def _recover(comm: Any, error: Exception, name: str, *arguments: Any) -> None:
    route_of(comm).recover(ON_ARRAYS[name], arguments, error)
