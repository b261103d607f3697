"""After the ranks' agreement has failed: is the program wrong, or is the call one for MPI?"""

from typing import Any, NamedTuple

from ..communicator import Communicator
from ..dtypes import DType
from ..errors import MismatchError, name_ranks
from .arrays import OPERATOR_NAMES, Counts, Prepared
from .buffers import BYTE
from .calls import Method
from .extensions import LOADED

DIFFERENT_TYPES = "the ranks describe the data with different datatypes"
_MOST_VARIANTS_SHOWN = 8


class Description(NamedTuple):
    """One rank's call, with None for what it does not know."""

    name: str
    root: int | None
    op: str | None
    reason: str | None
    """Why this rank cannot run it on mpicoll."""
    dtype: str | None = None
    itemsize: int = 0
    sent: Counts = None
    received: Counts = None
    has_type: bool = False

    def __str__(self) -> str:
        shown = {"sends": self.sent, "receives": self.received}
        parts = [f"{verb} {n} {self.dtype}" for verb, n in shown.items() if n is not None]
        parts += [f"op={self.op}"] * bool(self.op) + [f"root={self.root}"] * (self.root is not None)
        return f"{self.name}({', '.join(parts)})"


def describe(method: Method, arguments: tuple[Any, ...], call: Prepared | str) -> Description:
    """`call` is what `method.prepare` gave, or why it gave nothing."""
    root = op = None
    if method.root_at:
        root = int(arguments[method.root_at])
    if method.op_at:
        op = OPERATOR_NAMES.get(getattr(arguments[method.op_at], "handle", 0), "custom")
    if isinstance(call, str):
        return Description(method.name, root, op, call)
    _, dtype, sent, received = call
    data = str(dtype), dtype.itemsize, sent, received, has_type(method, dtype, has_data(call))
    return Description(method.name, root, op, None, *data)


def has_data(call: Prepared) -> bool:
    return _any(call[2]) or _any(call[3])


def has_type(method: Method, dtype: DType, has_data: bool) -> bool:
    """Whether the others' datatypes must match. In a move bytes match any, as does no data."""
    return has_data and (method.op_at is not None or dtype != BYTE)


def settle(ring: Communicator, mine: Description) -> str:
    """Why MPI is to run the call. Raises MismatchError if MPI does not allow it. Collective."""
    everyone = ring.allgather_object(mine)
    reasons = [each.reason for each in everyone if each.reason]
    reason = LOADED if LOADED in reasons else next(iter(reasons), None)
    types = {each.dtype for each in everyone if each.has_type}
    fits = len({each[:3] for each in everyone}) == 1 and len(types) <= 1
    fits = fits and all(_receives(ring.rank, mine, *pair) for pair in enumerate(everyone))
    if all(ring.allgather_object(fits)):
        return reason or DIFFERENT_TYPES
    variants: dict[str, list[int]] = {}
    for rank, each in enumerate(everyone):
        variants.setdefault(str(each), []).append(rank)
    lines = [f"  {name_ranks(ranks, ring.hosts)}: {call}" for call, ranks in variants.items()]
    if len(lines) > _MOST_VARIANTS_SHOWN:
        lines[_MOST_VARIANTS_SHOWN:] = [f"  and {len(lines) - _MOST_VARIANTS_SHOWN} more variants"]
    raise MismatchError(
        f"{mine.name}: the ranks' calls do not fit together, so nothing was written:\n"
        + "\n".join(lines)
        + "\nAll ranks of a communicator must make the same collectives in the same order."
    ) from None


def _any(counts: Counts) -> bool:
    return any(counts) if isinstance(counts, list) else bool(counts)


def _receives(rank: int, mine: Description, peer: int, theirs: Description) -> bool:
    """Whether this rank expects as many bytes from `peer` as that sends."""
    if mine.received is None or theirs.sent is None:
        return True
    expected = mine.received[peer] if isinstance(mine.received, list) else mine.received
    sent = theirs.sent[rank] if isinstance(theirs.sent, list) else theirs.sent
    return expected * mine.itemsize == sent * theirs.itemsize
