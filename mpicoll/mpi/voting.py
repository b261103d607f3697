"""How the ranks find out cheaply that MPI has to run a call.

A rank that can run a call on the ring simply does. One that cannot casts a ballot, which is a tiny
collective of its own. If all do the same, that is the whole cost. If not, the ring's agreement
fails with nothing written, and the ranks compare their calls, which is slow. So once a call has
gone to MPI, all ranks vote before each call of that name, until many in a row have stayed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..collectives import ALLGATHER
from ..communicator import Communicator
from ..errors import MismatchError
from .arrays import OPERATOR_NAMES, Prepared
from .buffers import NUMBERS, OPAQUE
from .calls import Method
from .settlement import DIFFERENT_TYPES, has_type

_VOTES_AFTER_DOUBT = 1000
_MATCHES_ANY = 128
_OPERATORS = {handle: 53 * number for number, handle in enumerate(OPERATOR_NAMES, 1)}


class Poll:
    """The votes on one sequence of calls. Its state is the same on all ranks."""

    def __init__(self, size: int, on_change: Callable[[], None] = lambda: None) -> None:
        self.doubts: dict[str, int] = {}
        """For the calls that need a vote, how many more will."""
        self._size, self._on_change = size, on_change
        self._own, self._all = bytearray(2), bytearray(2 * size)
        """A ballot: a hash of the call, its root and its operator; and its dtype, or 0 for MPI."""
        self._own_array = np.frombuffer(self._own, OPAQUE)
        self._all_array = np.frombuffer(self._all, OPAQUE)

    def doubt(self, name: str) -> None:
        is_new = name not in self.doubts
        self.doubts[name] = _VOTES_AFTER_DOUBT
        if is_new:
            self._on_change()

    def vote(
        self, ring: Communicator, method: Method, arguments: tuple[Any, ...], call: Any
    ) -> str | None:
        """Why MPI is to run the call, or None if all ranks can run it, and on one dtype."""
        own, everyone, name, subject = self._own, self._all, method.name, method.number
        if method.root_at:
            subject += 37 * arguments[method.root_at].__index__()
        if method.op_at:
            subject += _OPERATORS.get(getattr(arguments[method.op_at], "handle", 0), 0)
        own[0], own[1] = subject & 255, 0 if type(call) is str else _kind(method, call)
        ring._run_for_mpi(ALLGATHER, self._own_array, self._all_array, None, None, 0)
        is_unanimous = everyone == own * self._size
        if not is_unanimous:
            kinds = set(everyone[1::2])
            types = [kind for kind in kinds if 0 < kind < _MATCHES_ANY]
            if len(types) > 1 or everyone[::2] != own[:1] * self._size:
                raise MismatchError("the ranks vote on different calls")
            is_unanimous = len({kind % _MATCHES_ANY for kind in kinds}) == 1
        if not own[1] or not is_unanimous:
            self.doubt(name)
            if type(call) is str:
                return call
            return "another rank cannot run it" if 0 in kinds else DIFFERENT_TYPES
        self.doubts[name] -= 1
        if not self.doubts[name]:
            del self.doubts[name]
            self._on_change()
        return None


def _kind(method: Method, call: Prepared) -> int:
    return NUMBERS[call[1]] + (0 if has_type(method, call) else _MATCHES_ANY)
