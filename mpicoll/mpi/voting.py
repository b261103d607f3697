"""How the ranks find out cheaply that MPI has to run a call.

A rank that can run a call on the ring simply does. One that cannot casts a ballot, which is a tiny
collective of its own. If all do the same, that is the whole cost. If not, the ring's agreement
fails with nothing written, and the ranks compare their calls, which is slow. So once that has
happened, all ranks vote before each call of that name, until many in a row have stayed.
"""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from ..collectives import ALLGATHER
from ..communicator import Communicator
from ..errors import MismatchError
from .arrays import OPERATOR_NAMES, Prepared, as_root
from .buffers import NUMBERS, OPAQUE
from .calls import Method
from .settlement import DIFFERENT_TYPES, has_data, has_type

UNANIMOUS = "no rank can run it"
_VOTES_AFTER_DOUBT = 1000
_MATCHES_ANY = 128
_METHOD_SHIFT, _OPERATOR_SHIFT, _KIND_SHIFT = 32, 40, 48
"""A ballot is one word: the root, the method, the operator, and the dtype or 0 for MPI."""
OPERATOR_PARTS = {handle: n << _OPERATOR_SHIFT for n, handle in enumerate(OPERATOR_NAMES, 1)}


def method_part(method: Method) -> int:
    return method.number << _METHOD_SHIFT


class Poll:
    """The votes on one sequence of calls. Its state is the same on all ranks."""

    def __init__(self, size: int, on_change: Callable[[], None]) -> None:
        self.doubts: dict[str, int] = {}
        """For the calls that need a vote, how many more will."""
        self._on_change = on_change
        self._own, self._all = array("q", [0]), array("q", [0] * size)
        self.ballot = np.frombuffer(self._own, OPAQUE)
        self.ballots = np.frombuffer(self._all, OPAQUE)

    def doubt(self, name: str) -> None:
        is_new = name not in self.doubts
        self.doubts[name] = _VOTES_AFTER_DOUBT
        if is_new:
            self._on_change()

    def vote_on(
        self, ring: Communicator, method: Method, arguments: tuple[Any, ...], call: Prepared | str
    ) -> str | None:
        """`vote`, for what `Route.prepare` gave."""
        subject = method_part(method)
        if method.root_at:
            subject += as_root(ring, arguments[method.root_at])
        if method.op_at:
            subject += OPERATOR_PARTS.get(getattr(arguments[method.op_at], "handle", 0), 0)
        if isinstance(call, str):
            return self.vote(ring, method, subject, None, False) and call
        return self.vote(ring, method, subject, call[1], has_data(call))

    def vote(
        self, ring: Communicator, method: Method, subject: int, dtype: Any, has_data: bool
    ) -> str | None:
        """Cast a ballot, with no `dtype` if this rank cannot run the call, and `tally`."""
        if dtype is not None:
            kind = NUMBERS[dtype] + (0 if has_type(method, dtype, has_data) else _MATCHES_ANY)
            subject += kind << _KIND_SHIFT
        self._own[0] = subject
        ring._run_for_mpi(ALLGATHER, self.ballot, self.ballots, None, None, 0)
        return self.tally(method.name)

    def tally(self, name: str) -> str | None:
        """Why MPI is to run the call, or None if all ranks can run it, and on one dtype."""
        if len(ballots := set(self._all)) > 1:
            kinds = {ballot >> _KIND_SHIFT for ballot in ballots}
            types = [kind for kind in kinds if 0 < kind < _MATCHES_ANY]
            if len(types) > 1 or len({ballot % (1 << _KIND_SHIFT) for ballot in ballots}) > 1:
                raise MismatchError("the ranks vote on different calls")
            if len({kind % _MATCHES_ANY for kind in kinds}) > 1:
                self.doubt(name)
                return "another rank cannot run it" if 0 in kinds else DIFFERENT_TYPES
        if not self._own[0] >> _KIND_SHIFT:
            return UNANIMOUS
        self.doubts[name] -= 1
        if not self.doubts[name]:
            del self.doubts[name]
            self._on_change()
        return None
