"""The reductions whose results are not like their inputs: extrema with indices, and exact sums."""

import math
from typing import Any

import numpy as np

from ... import runtime
from ...communicator import Communicator
from ...conformance import oracle
from .workload import EXACT_DOT, LOCATING, NO_OUT, PERIOD, Workload, count_unequal, pattern

_MPI_PAIRS = {"f4": "FLOAT_INT", "f8": "DOUBLE_INT", "i2": "SHORT_INT", "i4": "TWOINT"}
_MPI_PAIRS["i8"] = "LONG_INT"

Parts = tuple[str, dict[str, Any], Any]
"""A statement, its names, and what counts the wrong elements in its `y`."""


def ours(comm: Communicator, workload: Workload) -> Parts:
    """Through mpicoll. A dot product is that of `x` with itself."""
    case, names = workload.case, {"comm": comm, "x": workload.x}
    if case.op not in LOCATING:
        statement = f"y = comm.{case.op.name}(x{', x' * (case.op is EXACT_DOT)})"
        return statement, names, lambda y, root: int(workload.memory.to_host(y) != _total(workload))
    if case.mode != NO_OUT:
        names["out"] = workload.y, workload.memory.empty(workload.y.shape, np.dtype(np.int64))
    statement = f"y = comm.{case.op.name}(x{', out=out' * ('out' in names)})"
    return statement, names, lambda y, root: _misplaced(workload, *map(workload.memory.to_host, y))


def with_mpi4py(workload: Workload) -> Parts | None:
    """MINLOC on pairs whose indices are set beforehand, or an ordinary sum, which is not judged."""
    MPI, case = runtime.load_mpi(), workload.case
    names = {"mpi": MPI.COMM_WORLD, "x": workload.x, "IN_PLACE": MPI.IN_PLACE}
    if case.op not in LOCATING and case.dtype.itemsize >= 4:
        names["y"] = total = np.empty(1, case.dtype)
        names["ybuf"] = [total, 1, MPI.Datatype.fromcode(case.dtype.char)]
        local = "x.dot(x)" if case.op is EXACT_DOT else "x.sum()"
        return f"y[0] = {local}\nmpi.Allreduce(IN_PLACE, ybuf)", names, lambda y, root: 0
    if case.op not in LOCATING or not (name := _MPI_PAIRS.get(case.dtype.str[1:])):
        return None
    fields = np.dtype([("value", case.dtype), ("index", np.intc)], align=True)
    pairs, y = (
        np.full(case.count, np.array((0, workload.rank), fields)),
        np.empty(case.count, fields),
    )
    names |= {"values": pairs["value"], "y": y, "op": getattr(MPI, case.op.name.upper())}
    names |= {"xbuf": [pairs, len(y), getattr(MPI, name)], "ybuf": [y, len(y), getattr(MPI, name)]}
    statement = "values[...] = x\nmpi.Allreduce(xbuf, ybuf, op)"
    return statement, names, lambda y, root: _misplaced(workload, y["value"], y["index"])


def _patterns(workload: Workload) -> np.ndarray:
    case = workload.case
    return np.stack([pattern(case.dtype, None, rank, case.ranks) for rank in range(case.ranks)])


def _misplaced(workload: Workload, values: np.ndarray, indices: np.ndarray) -> int:
    everyone = _patterns(workload)
    ranks = getattr(everyone, f"arg{LOCATING[workload.case.op]}")(0)
    wrong = count_unequal(np.ascontiguousarray(values), everyone[ranks, range(PERIOD)])
    return wrong + count_unequal(indices.astype(np.int64), ranks)


def _total(workload: Workload) -> Any:
    """The exact sum of all ranks' terms, rounded."""
    case, terms = workload.case, _patterns(workload)
    if case.op is EXACT_DOT:
        terms = oracle.reduced([terms, terms], "prod")
    periods, rest = divmod(case.count, PERIOD)
    terms = terms.astype(complex)
    # Multiplying by a power of two is exact.
    parts = [terms * (1 << bit) for bit in range(periods.bit_length()) if periods >> bit & 1]
    flat = np.hstack([*parts, terms[:, :rest]]).ravel()
    total = np.array(complex(math.fsum(flat.real), math.fsum(flat.imag)))
    return (total if case.dtype.kind == "c" else total.real).astype(case.dtype)
