"""The contract for backends. Register a `Backend` subclass in entry-point group mpicoll.backends.

A backend defines a method for each collective that it can run, named after it:

    def allreduce(self, call: Call, x, out) -> None: ...

By then the arguments are checked and all ranks agree on the call. `x` and `out` are flat,
contiguous arrays of `call.dtype` on the backend's device, and either is None on a rank that has
none. The method fills `out` and leaves `x` alone. On a device it only has to queue that on the
stream `(out if x is None else x).memory.stream`.

A backend for a device may also move messages between devices, which otherwise go through the host:

    def send(self, x, peer: int) -> None: ...
    def recv(self, out, peer: int) -> None: ...

mpicoll has then matched the two calls, and either may block until the peer has made the other.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from .arrays.memory import HOST, Memory
from .collectives import Collective
from .dtypes import DType

__all__ = ["CONTRACT_VERSION", "Backend", "Call", "Group", "Memory", "Path", "Support"]

CONTRACT_VERSION = 1

Path = Literal["native", "widened", "staged", "fallback"]
NOTHING = slice(0, 0)


@dataclass(frozen=True, slots=True)
class Call:
    """One collective, as this rank takes part in it. Lengths and slices count elements."""

    collective: Collective
    dtype: DType
    reduction: str | None
    root: int
    sends: tuple[slice, ...]
    """For each rank, the part of this rank's `x` that is meant for it."""
    receives: tuple[slice, ...]
    """For each rank, the part of this rank's `out` that its data goes, or is reduced, into."""
    block: int
    """The longest part that any rank has for any other. The same on all ranks."""
    signature: int
    """A 64-bit hash of the call. The same on all ranks."""


class Support(NamedTuple):
    """How a backend would run a call: `path` is None if it cannot."""

    path: Path | None
    reason: str


class Group(Protocol):
    """The ranks that a backend serves, and the means to reach them on the host.

    Each wait in here ends in an error on a timeout, a lost rank or Ctrl-C.
    """

    rank: int
    size: int
    hosts: tuple[str, ...]
    local_rank: int
    local_size: int

    def allgather_object(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. Collective."""

    def transfer(
        self, sends: Iterable[tuple[int, np.ndarray]], receives: Iterable[tuple[int, np.ndarray]]
    ) -> None:
        """Send and receive contiguous host arrays of under 2 GiB, given as (peer, array)."""

    def run_on_host(self, call: Call, x: np.ndarray | None, out: np.ndarray | None) -> None:
        """Run `call` on host arrays through the ring's own CPU backend. Collective."""

    def wait(self, done: Callable[[], bool]) -> None:
        """Poll `done` until it is true."""

    def subset(self, ranks: Sequence[int]) -> "Group":
        """Some of these ranks, this one among them, numbered in the order given. Local."""


class Backend:
    """One ring's use of a backend. All ranks make it together."""

    contract_version: ClassVar[int] = CONTRACT_VERSION
    """The version of this contract that the backend was written for."""
    device: ClassVar[str] = "cpu"
    exact_order: ClassVar[bool] = True
    """Whether float sums and products follow the pairwise order, and so equal the reference."""
    in_place: ClassVar[bool] = False
    """Whether `x[call.sends[rank]]` may be `out[call.receives[rank]]`; if not, they lie apart."""
    memory: Memory = HOST
    """How arrays get to and from the backend's device."""

    @classmethod
    def probe(cls) -> None:
        """Raise `UnavailableError` if this process cannot use the backend. Local."""

    @classmethod
    def devices(cls) -> list[str]:
        """A line on each device that this process can use, once `probe` has passed. Local."""
        return []

    @classmethod
    def foresee(cls, collective: Collective, dtype: DType, reduction: str | None) -> Support:
        """As `supports`, before the backend has started."""
        if hasattr(cls, collective.name):
            return Support("native", f"it implements {collective.name}")
        return Support(None, f"it does not implement {collective.name}")

    def __init__(self, group: Group) -> None:
        self.group = group

    def memory_in(self, library: str | None) -> Memory:
        """`memory`, on the stream that is current now, for the arrays of `library` if given."""
        return self.memory

    def place(self, ordinals: Sequence[int | None]) -> None:
        """Learn each rank's device for the next call; None leaves it as it was. Collective."""

    def supports(self, collective: Collective, dtype: DType, reduction: str | None) -> Support:
        """How such a call would run. Local, and the same on all ranks."""
        return self.foresee(collective, dtype, reduction)

    def close(self) -> None:
        """Release what the backend holds. Local."""
