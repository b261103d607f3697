"""Each case through mpi4py's buffer calls, at their fastest.

Buffers are described once, outside the loop, with their count and MPI datatype; receive counts are
known beforehand; and packing a strided input reuses one buffer.
"""

from typing import Any

import numpy as np

from ... import dtypes, runtime
from ...collectives import BARRIER, BROADCAST, REDUCE_SCATTER
from .cases import IN_PLACE, MANY, NO_OUT, ROUNDTRIP, SENDRECV, STRIDED, Case
from .entries import Entry, pieces, roundtrip
from .workload import Workload


def entry(workload: Workload) -> Entry | None:
    """The case on MPI_COMM_WORLD, or None if mpi4py cannot say it."""
    MPI, case = runtime.load_mpi(), workload.case
    if case.reduction and case.dtype == dtypes.BFLOAT16:
        return None
    datatype = MPI.Datatype.fromcode("H" if case.dtype == dtypes.BFLOAT16 else case.dtype.char)
    names = {
        "mpi": MPI.COMM_WORLD,
        "IN_PLACE": MPI.IN_PLACE,
        "op": case.reduction and getattr(MPI, _reduction_name(case)),
        "datatype": datatype,
        "dtype": case.dtype,
        "empty": np.empty,
    }
    lines = (_many if case.op is MANY else _single)(workload, names)
    return Entry(workload, "\n".join(lines), names, refusals=(MPI.Exception,))


def _reduction_name(case: Case) -> str:
    assert case.reduction is not None
    if case.dtype == dtypes.BOOL:
        return "L" + dtypes.logical(case.reduction).removeprefix("b").upper()
    return "SUM" if case.reduction == "avg" else case.reduction.upper()


def _single(workload: Workload, names: dict[str, Any]) -> list[str]:
    case, op, x, y = workload.case, workload.case.op, workload.x, workload.y
    lines = []
    if case.mode == STRIDED:
        names["strided"], x = x, np.empty_like(x)
        lines.append(_on_root("x[...] = strided", op.from_root))
    blocks = case.blocks(workload.rank)
    uneven = (blocks.tolist(), (np.cumsum(blocks) - blocks).tolist())
    each = uneven if op.uneven else int(blocks[0])
    sent = each if op.splits and op is not REDUCE_SCATTER else len(x)
    received = each if op.joins else len(y)
    names |= {"x": x, "y": y, "length": len(y), "received": received}
    names |= {"xbuf": [x, sent, names["datatype"]], "ybuf": [y, received, names["datatype"]]}
    if op is REDUCE_SCATTER:
        names["xbuf"][1] = None
    if case.mode == NO_OUT:
        new = "ybuf = [y := empty(length, dtype), received, datatype]"
        lines.append(_on_root(new, op.to_root))
    if op is REDUCE_SCATTER and case.mode == IN_PLACE:
        # MPI leaves the result at the front.
        names["y"] = x[: len(y)]
    lines.append(_call(workload))
    if case.reduction == "avg":
        lines.append(_on_root("y /= ranks", op.to_root))
    return lines


def _call(workload: Workload) -> str:
    op, in_place = workload.case.op, workload.case.mode == IN_PLACE
    if op is BARRIER:
        return "mpi.Barrier()"
    if op is ROUNDTRIP:
        calls = "mpi.Send(xbuf, peer)", "mpi.Recv(ybuf, peer)", "mpi.Send(ybuf, peer)"
        return roundtrip(workload, *calls)
    if op is SENDRECV and in_place:
        return "mpi.Sendrecv_replace(ybuf, after, 0, before)"
    if op is SENDRECV:
        return "mpi.Sendrecv(xbuf, after, 0, ybuf, before)"
    if op is BROADCAST and in_place:
        return "mpi.Bcast(ybuf, root)"
    if op is BROADCAST:
        return "mpi.Bcast(xbuf if rank == root else ybuf, root)\nif rank == root: y[...] = x"
    if not in_place:
        buffers = "xbuf, ybuf"
    elif op.from_root:
        buffers = "xbuf, IN_PLACE if rank == root else ybuf"
    elif op.to_root:
        buffers = "IN_PLACE if rank == root else xbuf, ybuf"
    else:
        buffers = "IN_PLACE, xbuf" if op is REDUCE_SCATTER else "IN_PLACE, ybuf"
    method = "Reduce_scatter_block" if op is REDUCE_SCATTER else op.name.capitalize()
    return f"mpi.{method}({', '.join([buffers, *['op'] * op.reduces, *['root'] * op.rooted])})"


def _many(workload: Workload, names: dict[str, Any]) -> list[str]:
    case = workload.case
    xs, ys = pieces(case, workload.x), pieces(case, workload.y)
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


def _on_root(line: str, only: bool) -> str:
    return f"if rank == root: {line}" if only else line
