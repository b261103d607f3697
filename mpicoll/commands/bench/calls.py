"""Each problem as the users of mpicoll and of mpi4py would write it, from the op's record."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import dtypes, runtime
from ...arrays.memory import HOST
from ...collectives import BARRIER, BROADCAST
from ...communicator import Communicator
from ..timing import Contender
from . import composites
from .workload import (
    COMPOSITES,
    IN_PLACE,
    MANY,
    NO_OUT,
    ROUNDTRIP,
    SENDRECV,
    STRIDED,
    Problem,
    Workload,
)

REWRITE_FROM = 64 << 10
"""From this size, the input is rewritten before each call, and each call is timed alone."""
_MPI_NAMES = {"reduce_scatter": "Reduce_scatter_block", "reduce_scatterv": "Reduce_scatter"}
_MPI_NAMES["broadcast"] = "Bcast"


class CheckedCall(Contender):
    """A `statement` on `workload`, which may also use `root` and the ranks' numbers.

    `judge(y, root)` counts wrong elements, by default as the workload does. `refusals` are what the
    library raises, on all ranks alike, for a call that it lacks.
    """

    def __init__(
        self,
        workload: Workload,
        statement: str,
        names: dict[str, Any],
        judge: Callable[[Any, int], int] | None = None,
        refusals: tuple[type[Exception], ...] = (),
    ) -> None:
        self.workload, self.refusals = workload, refusals
        self._judge = judge or workload.count_wrong
        case, rank, ranks = workload.case, workload.rank, workload.case.ranks
        known = {"rank": rank, "ranks": ranks, "peer": rank ^ 1, "memory": workload.memory}
        rotating = case.op.rooted and case.root is None
        super().__init__(
            statement,
            known | {"after": (rank + 1) % ranks, "before": (rank - 1) % ranks} | names,
            varying=("root", range(ranks) if rotating else [case.root or 0]),
            before=workload.rewrite,
            alone=case.nbytes >= REWRITE_FROM,
            finish="pass" if workload.memory is HOST else "memory.synchronize()",
        )

    def try_once(self, root: int, verify: bool = True) -> int:
        """Make one call from a fresh start, and count this rank's wrong elements."""
        self.workload.reset()
        _, result = self.run([root])
        return self._judge(result, root) if verify and self.workload.case.count else 0


def roundtrip(workload: Workload, send: str, receive: str, send_back: str) -> str:
    """This rank's part in a round trip."""
    if workload.rank ^ 1 == workload.case.ranks:
        return "pass"
    return f"{receive}\n{send_back}" if workload.rank % 2 else f"{send}\n{receive}"


def ours(comm: Communicator, case: Problem, plain: Workload | None = None) -> CheckedCall:
    """The case through mpicoll's public call; on the arrays of `plain`, if ordinary ones do."""
    op, memory = case.op, comm.memory()
    if memory is not HOST or case.shared or plain is None:
        plain = Workload(case, comm.rank, memory, comm.empty if case.shared else np.empty)
    if op in COMPOSITES:
        return CheckedCall(plain, *composites.ours(comm, plain))
    names = {"comm": comm, "x": plain.x, "y": plain.y, "op": case.reduction}
    if op is MANY:
        names["x"] = plain.pieces(plain.x)
        names["y"] = names["x"] if case.mode == IN_PLACE else plain.pieces(plain.y)
    names["counts"] = case.blocks(comm.rank)
    arguments = ["x, after, before" if op is SENDRECV else "x"]
    arguments += ["counts"] * (op.uneven and op.splits)
    arguments += ["op"] * op.reduces + ["root=root"] * op.rooted
    form = "y = comm.{}({})" if case.mode == NO_OUT else "comm.{}({}, out=y)"
    statement = "comm.barrier()" if op is BARRIER else form.format(op.name, ", ".join(arguments))
    if op is ROUNDTRIP:
        like = ", like=x" * (case.mode == NO_OUT and memory is not HOST)
        receive = form.format("recv", "peer" + like)
        statement = roundtrip(plain, "comm.send(x, peer)", receive, "comm.send(y, peer)")
    return CheckedCall(plain, statement, names)


def memcpy(case: Problem) -> CheckedCall:
    """A copy of the case's size within each rank: what memory itself allows."""
    workload = Workload(Problem(BROADCAST, case.dtype, None, case.nbytes, 1), 0)
    x, y = workload.x.view(np.uint8).data, workload.y.view(np.uint8).data
    return CheckedCall(workload, "target[:] = x", {"x": x, "target": y, "y": workload.y})


def with_mpi4py(workload: Workload) -> CheckedCall | None:
    """The case through mpi4py's buffer calls at their fastest, or None if it has no such call.

    Buffers are described once, outside the loop, with their count and MPI datatype; receive counts
    are known beforehand; and packing a strided input reuses one buffer.
    """
    MPI, case = runtime.load_mpi(), workload.case
    if case.op in COMPOSITES:
        parts = composites.with_mpi4py(workload)
        return parts and CheckedCall(workload, *parts, refusals=(MPI.Exception,))
    method = _MPI_NAMES.get(case.op.name, case.op.name.capitalize())
    is_known = hasattr(MPI.COMM_WORLD, method) or case.op in (MANY, ROUNDTRIP)
    if not is_known or (case.reduction and case.dtype == dtypes.BFLOAT16):
        return None
    reduction = "sum" if case.reduction in (None, "avg") else str(case.reduction)
    if case.dtype == dtypes.BOOL:
        reduction = "l" + dtypes.logical(reduction).removeprefix("b")
    datatype = MPI.Datatype.fromcode("H" if case.dtype == dtypes.BFLOAT16 else case.dtype.char)
    names = {"mpi": MPI.COMM_WORLD, "IN_PLACE": MPI.IN_PLACE, "op": getattr(MPI, reduction.upper())}
    names |= {"datatype": datatype, "dtype": case.dtype, "empty": np.empty}
    lines = _mpi_many(workload, names) if case.op is MANY else _mpi_single(workload, names, method)
    # MPI leaves the result undefined on a rank that gets nobody's input.
    judge = (lambda y, root: 0) if case.op.prefix == workload.rank == 0 else None
    return CheckedCall(workload, "\n".join(lines), names, judge, (MPI.Exception,))


def _mpi_single(workload: Workload, names: dict[str, Any], method: str) -> list[str]:
    case, op, x, y = workload.case, workload.case.op, workload.x, workload.y
    in_place, scatters_sum = case.mode == IN_PLACE, op.reduces and op.splits
    on_root = "if rank == root: "
    if case.mode == STRIDED:
        names["strided"], x = x, np.empty_like(x)
    blocks = names["counts"] = case.blocks(workload.rank)
    each = (blocks, (np.cumsum(blocks) - blocks).tolist()) if op.uneven else blocks[0]
    sent = None if scatters_sum else each if op.splits else len(x)
    received = each if op.joins else len(y)
    # MPI leaves a reduce_scatter in place at the front.
    names |= {"x": x, "y": x[: len(y)] if scatters_sum and in_place else y}
    names |= {"xbuf": [x, sent, names["datatype"]], "ybuf": [y, received, names["datatype"]]}
    names |= {"length": len(y), "received": received}
    buffers = "xbuf, ybuf"
    if in_place and op.from_root:
        buffers = "xbuf, IN_PLACE if rank == root else ybuf"
    elif in_place and op.to_root:
        buffers = "IN_PLACE if rank == root else xbuf, ybuf"
    elif in_place:
        buffers = "IN_PLACE, xbuf" if scatters_sum else "IN_PLACE, ybuf"
    rest = ", counts" * (scatters_sum and op.uneven) + ", op" * op.reduces + ", root" * op.rooted
    sends = "mpi.Send(xbuf, peer)", "mpi.Recv(ybuf, peer)", "mpi.Send(ybuf, peer)"
    special = {
        BARRIER: "mpi.Barrier()",
        ROUNDTRIP: roundtrip(workload, *sends),
        SENDRECV: "mpi.Sendrecv(xbuf, after, 0, ybuf, before)",
        BROADCAST: f"mpi.Bcast(xbuf if rank == root else ybuf, root)\n{on_root}y[...] = x",
    }
    if in_place:
        special[SENDRECV] = "mpi.Sendrecv_replace(ybuf, after, 0, before)"
        special[BROADCAST] = "mpi.Bcast(ybuf, root)"
    allocate = "ybuf = [y := empty(length, dtype), received, datatype]"
    averaged = len(op.sources(workload.rank, case.ranks, workload.rank)) or 1
    return [
        *[on_root * op.from_root + "x[...] = strided"] * (case.mode == STRIDED),
        *[on_root * op.to_root + allocate] * (case.mode == NO_OUT),
        special.get(op, f"mpi.{method}({buffers}{rest})"),
        *[on_root * op.to_root + f"y /= {averaged}"] * (case.reduction == "avg"),
    ]


def _mpi_many(workload: Workload, names: dict[str, Any]) -> list[str]:
    case, xs, ys = workload.case, workload.pieces(workload.x), workload.pieces(workload.y)
    sources = {IN_PLACE: [names["IN_PLACE"]] * len(xs), STRIDED: xs}.get(case.mode)
    xbufs, ybufs = ([[each, len(each), names["datatype"]] for each in side] for side in (xs, ys))
    names |= {"y": ys, "pairs": list(zip(sources or xbufs, ybufs, strict=True))}
    body = {
        NO_OUT: "y.append(new := empty(xbuf[1], dtype)); mpi.Allreduce(xbuf, [new, datatype], op)",
        STRIDED: "ybuf[0][...] = xbuf; mpi.Allreduce(IN_PLACE, ybuf, op)",
    }.get(case.mode, "mpi.Allreduce(xbuf, ybuf, op)")
    return [
        *["y = []"] * (case.mode == NO_OUT),
        f"for xbuf, ybuf in pairs: {body}",
        *["for each in y: each /= ranks"] * (case.reduction == "avg"),
    ]
