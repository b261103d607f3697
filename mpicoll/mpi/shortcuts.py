"""Runners: compiled functions that take the usual forms of a method's arguments to the ring.

A runner gives one of these, or raises what the ring does.

    MISS            it has done nothing, and Python is to read the arguments
    None            a blocking call has run
    a str           MPI is to run it, for this reason
    anything else   what `Route.begin` gave for a nonblocking call
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from mpi4py import MPI

from ..collectives import ALLGATHER, COLLECTIVES
from ..communicator import Communicator
from ..transport.cores import miss
from .arrays import REDUCTIONS
from .buffers import BYTE, CODES, DTYPES, NUMBERS, VIEWERS
from .calls import Method
from .voting import OPERATOR_PARTS, UNANIMOUS, Poll, method_part

Runner = Callable[..., Any]
Runners = dict[int, Runner]
"""By MPI handle, those of one method."""

ALSO_ON_MPI = "MPI's barrier takes in what was sent before it, which programs that test once need"
_RING_NAMES = {
    "Bcast": "broadcast",
    "Alltoallw": "alltoallv",
    "Reduce_scatter": "reduce_scatterv",
    "Reduce_scatter_block": "reduce_scatter",
}
_ELEMENTS = {dtype: (dtype, dtype.itemsize) for dtype in NUMBERS}
_MASK = (1 << min(8 * MPI._sizeof(MPI.Op), 63)) - 1
_HANDLES = {"handle_offset": MPI._addressof(MPI.SUM) - id(MPI.SUM), "handle_mask": _MASK}
# By handle. None stands for an error, and a handle that is missing is for MPI.
_DATATYPES = {handle & _MASK: _ELEMENTS[dtype] for handle, dtype in DTYPES.items()}
_OPERATORS = {
    handle & _MASK: (part, REDUCTIONS.get(handle, {})) for handle, part in OPERATOR_PARTS.items()
}
_TABLES = {
    "datatypes": {**_DATATYPES, MPI.DATATYPE_NULL.handle: None},
    "operators": {**_OPERATORS, MPI.OP_NULL.handle: None},
    "codes": {code: _ELEMENTS[dtype] for code, dtype in CODES.items()},
    "byte": _ELEMENTS[BYTE],
    "elements": _ELEMENTS,
    "viewers": VIEWERS,
    "in_place": MPI.IN_PLACE,
    "datatype_type": MPI.Datatype,
    "op_type": MPI.Op,
}
runs_votes = True
"""The profile turns this off, to learn why each call went to MPI."""


def for_blocking(ring: Communicator, method: Method, poll: Poll) -> Runner:
    """It holds for as long as `poll.doubts` has the same names."""
    numbers = {"blocks": 1, "always_votes": method.name in poll.doubts}
    done = ALSO_ON_MPI if method.name == "Barrier" else None
    objects: dict[str, Any] = {"run": ring._run_for_mpi, "done": done}
    if runs_votes:
        if (engine := ring._engine).channel.displaces and not numbers["always_votes"]:
            objects["run_displaced"] = engine.channel.accelerate(miss, engine.cache, in_turn=False)
        objects |= {
            "vote": partial(poll.vote, ring, method),
            "tally": partial(poll.tally, method.name),
        }
        objects |= {"ballot": poll.ballot, "ballots": poll.ballots}
        objects |= {"allgather": ALLGATHER, "unanimous": UNANIMOUS}
    elif numbers["always_votes"]:
        return miss
    return _runner(ring, method, numbers, objects)


def for_nonblocking(
    ring: Communicator, method: Method, begin: Runner, runners: Runners, handle: int
) -> Runner:
    """It gives MISS once `runners` has nothing for `handle`."""
    objects = {"run": begin, "runners": runners, "handle": handle}
    return _runner(ring, method, {}, objects)


def _runner(ring: Communicator, method: Method, numbers: dict[str, int], objects: Any) -> Runner:
    names = method.parameters
    collective = COLLECTIVES[_RING_NAMES.get(method.name, method.name.lower())]
    flags = "from_root", "to_root", "splits", "joins", "uneven"
    numbers |= {name: getattr(collective, name) for name in flags}
    numbers |= {
        **_HANDLES,
        "subject": method_part(method),
        "rank": ring.rank,
        "size": ring.size,
        "buffers": sum(name.endswith("buf") for name in names),
        "counts_at": names.index("recvcounts") if "recvcounts" in names else 0,
        "op_at": method.op_at or 0,
        "root_at": method.root_at or 0,
        "has_types": method.name == "Alltoallw",
        "drops_result": collective.prefix == 0 and ring.rank == 0,
    }
    return ring._engine.channel.mpi4py_runner(
        numbers, _TABLES | objects | {"collective": collective}
    )
