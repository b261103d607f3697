"""The rings that cases run on: for each kind, one on the backend and one on the reference."""

import os
from contextlib import suppress
from unittest.mock import patch

from ..communicator import Communicator
from .cases import Case

_SMALL_CHUNK_BYTES = 256


def place(kind: str, rank: int, size: int) -> tuple[int, int]:
    """The color and key of a rank of the world in a kind of ring."""
    return {
        "world": (0, rank),
        "halves": (2 * rank // size, rank),
        "reversed": (0, -rank),
        "odd-even": (rank % 2, rank),
    }[kind]


class Rings:
    """Each ring is made, by all ranks, when a case first needs it."""

    def __init__(self, control: Communicator, backend: str) -> None:
        self._control = control
        self.backend = backend
        self._references: dict[str, Communicator] = {"world": control}
        self._tested: dict[tuple[str, str], Communicator] = {}

    def reference(self, case: Case) -> Communicator:
        """The ring on which the reference runs `case`."""
        if case.ring not in self._references:
            control = self._control
            ring = control.split(*place(case.ring, control.rank, control.size))
            assert ring is not None
            self._references[case.ring] = ring
        return self._references[case.ring]

    def tested(self, case: Case) -> Communicator:
        """The ring on which the backend runs `case`, with no fallback."""
        key = case.ring, case.chunks
        if key not in self._tested:
            parent = self.reference(case)
            small = {"MPICOLL_CHUNK_BYTES": str(_SMALL_CHUNK_BYTES)} if key[1] == "small" else {}
            with patch.dict(os.environ, small):
                self._tested[key] = parent.dup(backend=self.backend, fallback=False)
        return self._tested[key]

    def abandon_tested(self) -> None:
        """Leave the backend's rings after an error, which frees any rank that waits on them."""
        while self._tested:
            with suppress(Exception):
                self._tested.popitem()[1].close()

    def close_tested(self) -> None:
        """Leave the backend's rings."""
        while self._tested:
            self._tested.popitem()[1].close()

    def close(self) -> None:
        """Leave all rings."""
        self.abandon_tested()
        for ring in self._references.values():
            ring.close()
