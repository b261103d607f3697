"""What an error of MPI's own means for the rings. Mostly, that a rank is gone."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

_CAUSE_TIME, _CAUSE_POLL = 1.0, 0.01
"""MPI can fail before a death shows in /proc, or before the dead rank's host has told of it."""


class Suspect(Protocol):
    ring_id: int
    rank: int

    @property
    def broken(self) -> bool: ...

    def name(self, *ranks: int) -> str: ...

    def loss(self) -> str | None: ...

    def lose(self, reason: str) -> None: ...


def break_rings(
    error: Exception, rings: Sequence[Suspect], caller: Suspect | None, listen: Callable[[], None]
) -> None:
    """Break `caller`, the ring in whose transfer MPI raised `error`, and say which rank is lost.

    MPI moves all transfers in any call, so the cause may lie in any of `rings`. With no `caller`,
    those that have lost a rank are broken, or else all. `listen` takes in the others' notices.
    """
    deadline = time.monotonic() + _CAUSE_TIME
    losses: dict[Suspect, str] = {}
    try:
        while not (losses := {ring: loss for ring in rings if (loss := ring.loss())}):
            if time.monotonic() > deadline or (caller and caller.broken):
                break
            time.sleep(_CAUSE_POLL)
            listen()
    finally:  # Ctrl-C must not leave a ring whose transfer never ends.
        elsewhere = (f"MPI failed, and in ring {r.ring_id} {loss}" for r, loss in losses.items())
        unknown = next(elsewhere, "MPI failed")
        for ring in [caller] if caller else losses or rings:
            here = ring.name(ring.rank)
            ring.lose(f"{losses.get(ring, unknown)} (MPI said to {here}: {error})")
