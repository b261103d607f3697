"""The upper-case collectives: each turns mpi4py's arguments into a step to run on a ring."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from mpi4py import MPI

from ..collectives import ALLGATHERV, ALLTOALLV, GATHERV, Collective
from ..communicator import Communicator
from ..dtypes import BFLOAT16, DType, ReductionName
from .buffers import (
    BYTE,
    NUMBERS,
    Array,
    Blocks,
    Unsupported,
    elements,
    integers,
    is_in_place,
    mixed,
    uneven,
)

Counts = int | list[int] | None
Prepared = tuple[Callable[[Communicator], Any], DType, Counts, Counts]
"""The step, its dtype, and how many elements this rank gives to and expects from each rank."""

IN_PLACE = MPI.IN_PLACE
_OPERATORS: dict[str, tuple[ReductionName, str]] = {
    "SUM": ("sum", "iufc"),
    "PROD": ("prod", "iufc"),
    "MAX": ("max", "iuf"),
    "MIN": ("min", "iuf"),
    "BAND": ("band", "iu"),
    "BOR": ("bor", "iu"),
    "BXOR": ("bxor", "iu"),
    "LAND": ("band", "b"),
    "LOR": ("bor", "b"),
    "LXOR": ("bxor", "b"),
}
"""For each of MPI's operators, mpicoll's name and the kinds of dtype on which they are one."""
REDUCTIONS = {
    getattr(MPI, name).handle: {
        dtype: reduction for dtype in NUMBERS if ("f" if dtype == BFLOAT16 else dtype.kind) in kinds
    }
    for name, (reduction, kinds) in _OPERATORS.items()
}
"""By the operator's handle and the dtype."""
OPERATOR_NAMES = {
    getattr(MPI, name).handle: name for name in [*_OPERATORS, "MINLOC", "MAXLOC", "REPLACE"]
}


class Place(Protocol):
    rank: int
    size: int


def as_root(place: Place, root: Any) -> int:
    """`root` as an int. Some builds of mpi4py take floats too, so it makes the conversion."""
    if type(root) is not int:
        (status := MPI.Status()).Set_source(root)
        root = status.source
    if not 0 <= root < place.size:
        raise MPI.Exception(MPI.ERR_ROOT)
    return root


def barrier(place: Place) -> Prepared:
    return lambda ring: ring.barrier(), BYTE, None, None


def bcast(place: Place, buf: Any, root: int) -> Prepared:
    if root == place.rank:
        x = elements(buf, False)
        # The root's buffer may be read-only, and then cannot be `out`.
        out = x if x.flags.writeable else None
        return lambda ring: ring.broadcast(x, root=root, out=out), x.dtype, len(x), None
    x = elements(buf, True)
    return lambda ring: ring.broadcast(x, root=root, out=x), x.dtype, None, len(x)


def allgather(place: Place, sendbuf: Any, recvbuf: Any) -> Prepared:
    out = elements(recvbuf, True, place.size)
    x = _own_block(place, out) if is_in_place(sendbuf) else _input(sendbuf, out)
    return lambda ring: ring.allgather(x, out=out), x.dtype, len(x), len(out) // place.size


def gather(place: Place, sendbuf: Any, recvbuf: Any, root: int) -> Prepared:
    if root != place.rank:
        x = elements(sendbuf, False)
        return lambda ring: ring.gather(x, root=root), x.dtype, len(x), None
    out = elements(recvbuf, True, place.size)
    x = _own_block(place, out) if is_in_place(sendbuf) else _input(sendbuf, out)
    return lambda ring: ring.gather(x, root=root, out=out), x.dtype, len(x), len(out) // place.size


def scatter(place: Place, sendbuf: Any, recvbuf: Any, root: int) -> Prepared:
    if root != place.rank:
        out = elements(recvbuf, True)
        return lambda ring: ring.scatter(root=root, out=out), out.dtype, None, len(out)
    x = elements(sendbuf, False, place.size)
    out = _root_output(recvbuf, _own_block(place, x))
    return lambda ring: ring.scatter(x, root=root, out=out), x.dtype, len(x) // place.size, len(out)


def alltoall(place: Place, sendbuf: Any, recvbuf: Any) -> Prepared:
    size = place.size
    out = elements(recvbuf, True, size)
    x = out if is_in_place(sendbuf) else _input(sendbuf, out, size)
    return lambda ring: ring.alltoall(x, out=out), x.dtype, len(x) // size, len(out) // size


def allgatherv(place: Place, sendbuf: Any, recvbuf: Any) -> Prepared:
    out = uneven(recvbuf, True, place.size)
    x = out.block(place.rank) if is_in_place(sendbuf) else _input(sendbuf, out)
    return partial(_fill, out, ALLGATHERV, x, None, None), x.dtype, len(x), out.counts


def gatherv(place: Place, sendbuf: Any, recvbuf: Any, root: int) -> Prepared:
    if root != place.rank:
        x = elements(sendbuf, False)
        return lambda ring: ring.gatherv(x, root=root), x.dtype, len(x), None
    out = uneven(recvbuf, True, place.size)
    x = out.block(root) if is_in_place(sendbuf) else _input(sendbuf, out)
    return partial(_fill, out, GATHERV, x, root, None), x.dtype, len(x), out.counts


def scatterv(place: Place, sendbuf: Any, recvbuf: Any, root: int) -> Prepared:
    if root != place.rank:
        out = elements(recvbuf, True)
        return lambda ring: ring.scatterv(root=root, out=out), out.dtype, None, len(out)
    blocks = uneven(sendbuf, False, place.size)
    x, counts, out = blocks.pack(), blocks.counts, _root_output(recvbuf, blocks.block(root))
    return lambda ring: ring.scatterv(x, counts, root=root, out=out), x.dtype, counts, len(out)


def alltoallv(place: Place, sendbuf: Any, recvbuf: Any) -> Prepared:
    return _exchange(place, sendbuf, recvbuf, uneven)


def alltoallw(place: Place, sendbuf: Any, recvbuf: Any) -> Prepared:
    return _exchange(place, sendbuf, recvbuf, mixed)


def allreduce(place: Place, sendbuf: Any, recvbuf: Any, op: Any) -> Prepared:
    x, out, name = _operands(sendbuf, recvbuf, op)
    return lambda ring: ring.allreduce(x, name, out=out), x.dtype, len(x), len(x)


def reduce(place: Place, sendbuf: Any, recvbuf: Any, op: Any, root: int) -> Prepared:
    if root == place.rank:
        x, out, name = _operands(sendbuf, recvbuf, op)
        return lambda ring: ring.reduce(x, name, root=root, out=out), x.dtype, len(x), len(x)
    x = elements(sendbuf, False)
    name = _reduction(op, x)
    return lambda ring: ring.reduce(x, name, root=root), x.dtype, len(x), None


def scan(place: Place, sendbuf: Any, recvbuf: Any, op: Any) -> Prepared:
    x, out, name = _operands(sendbuf, recvbuf, op)
    return lambda ring: ring.scan(x, name, out=out), x.dtype, len(x), len(x)


def exscan(place: Place, sendbuf: Any, recvbuf: Any, op: Any) -> Prepared:
    x, out, name = _operands(sendbuf, recvbuf, op)
    # MPI leaves rank 0's buffer alone, and programs rely on what they have put there.
    target = out if place.rank else None
    return lambda ring: ring.exscan(x, name, out=target), x.dtype, len(x), len(x)


def reduce_scatter_block(place: Place, sendbuf: Any, recvbuf: Any, op: Any) -> Prepared:
    if sendbuf is IN_PLACE or sendbuf is None:
        x = elements(recvbuf, True, place.size)
        out = x[: len(x) // place.size]
    else:
        x, out = elements(sendbuf, False, place.size), elements(recvbuf, True)
        _require_pair(x, out, len(out) * place.size)
    name = _reduction(op, x)
    return lambda ring: ring.reduce_scatter(x, name, out=out), x.dtype, len(out), len(out)


def reduce_scatter(place: Place, sendbuf: Any, recvbuf: Any, recvcounts: Any, op: Any) -> Prepared:
    out = elements(recvbuf, True)
    in_place = sendbuf is IN_PLACE or sendbuf is None
    counts = None if recvcounts is None and not in_place else integers(recvcounts, place.size)
    x = out if in_place else elements(sendbuf, False)
    if counts is not None:
        out = out[: counts[place.rank]] if in_place else out
        if min(counts) < 0 or len(out) != counts[place.rank]:
            raise ValueError("the counts do not fit")
    _require_pair(x, out, len(x) if counts is None else sum(counts))
    name = _reduction(op, x)

    def step(ring: Communicator) -> None:
        ring.reduce_scatterv(x, counts or ring.allgather_object(len(out)), name, out=out)

    return step, x.dtype, counts, len(out)


def _exchange(place: Place, sendbuf: Any, recvbuf: Any, parse: Callable[..., Blocks]) -> Prepared:
    out = parse(recvbuf, True, place.size)
    sent = out if is_in_place(sendbuf) else parse(sendbuf, False, place.size)
    x = _alike(sent.pack(), out)
    return partial(_fill, out, ALLTOALLV, x, None, sent.counts), x.dtype, sent.counts, out.counts


def _own_block(place: Place, array: Array) -> Array:
    count = len(array) // place.size
    return array[place.rank * count : (place.rank + 1) * count]


def _input(sendbuf: Any, out: Array | Blocks, blocks: int = 1) -> Array:
    return _alike(elements(sendbuf, False, blocks), out)


def _root_output(recvbuf: Any, own: Array) -> Array:
    """Where the root of a scatter puts its `own` block."""
    if is_in_place(recvbuf):
        return own if own.flags.writeable else np.empty_like(own)
    return _alike(elements(recvbuf, True), own)


def _alike(array: Array, model: Array | Blocks) -> Array:
    if array.dtype is model.dtype or array.dtype == model.dtype:
        return array
    if len(array):
        raise Unsupported("the datatypes sent and received differ")
    return np.empty(0, model.dtype)


def _fill(
    out: Blocks, collective: Collective, x: Array, root: int | None, counts: Any, ring: Communicator
) -> None:
    axes = 0, 0 if collective.splits else None
    ring._run_for_mpi(collective, x, out.joined, None, root, *axes, None, counts, False, out.counts)
    out.unpack()


def _operands(sendbuf: Any, recvbuf: Any, op: Any) -> tuple[Array, Array, ReductionName]:
    x = out = elements(recvbuf, True)
    if not is_in_place(sendbuf):
        _require_pair(x := elements(sendbuf, False), out, len(out))
    return x, out, _reduction(op, x)


def _require_pair(x: Array, out: Array, count: int) -> None:
    if len(x) != count or x.dtype != out.dtype:
        raise ValueError("the two buffers differ")


def _reduction(op: Any, x: Array) -> ReductionName:
    if (reduction := REDUCTIONS.get(op.handle, {}).get(x.dtype)) is not None:
        return reduction
    if name := OPERATOR_NAMES.get(op.handle):
        raise Unsupported(f"mpicoll lacks {name} of {x.dtype}")
    raise Unsupported("the operator is the program's own")
