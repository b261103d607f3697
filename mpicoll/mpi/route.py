"""One MPI communicator's ring, and how its ranks decide whether mpicoll or MPI runs a call.

A rank that can run a call on the ring simply does. One that cannot casts a ballot, which is a tiny
collective of its own. If all do the same, that is the whole cost. If not, the ring's agreement
fails with nothing written, and the ranks compare their calls, which is slow. So once a call has
gone to MPI, all ranks vote before each call of that name, until many in a row have stayed.
"""

import os
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..communicator import Communicator
from ..errors import MismatchError, PeerError
from ..settings import UNSET
from ..world import init
from .arrays import Prepared
from .buffers import NUMBERS, OPAQUE, Unsupported
from .calls import Method
from .settlement import DIFFERENT_TYPES, describe, settle

_VOTES_AFTER_DOUBT = 1000
_MOST_RINGS = 128
"""Each ring takes one of MPI's communicators, of which MPICH has 2048 for the whole program."""

_routes: dict[int, "Route"] = {}


class Route:
    """What all the wrappers of one MPI communicator share."""

    def __init__(self, mpi: Any, refusal: str | None = None) -> None:
        self.mpi = mpi
        """The communicator, as mpi4py's own class."""
        self.rank: int = mpi.rank if mpi else 0
        self.size: int = mpi.size if mpi else 0
        self.refusal = refusal or ("the communicator has one rank" if self.size == 1 else None)
        """Why MPI runs every call."""
        self.ring: Communicator | None = None
        self.doubts: dict[str, int] = {}
        """For the calls that need a vote, how many more will."""
        self.starter: Any = None
        """The nonblocking calls that were made before there was a ring."""
        self.spare: Any = None
        """A duplicate, on which the background thread calls MPI."""
        self._own_vote, self._votes = bytearray(2), bytearray(2 * self.size)
        self._ballot = np.frombuffer(self._own_vote, OPAQUE)
        self._ballots = np.frombuffer(self._votes, OPAQUE)

    def run(self, method: Method, arguments: tuple[Any, ...]) -> Any:
        """Run a blocking collective."""
        if self.starter is not None:
            self.starter.join()
            self.starter = None
        if self.refusal:
            return self.leave(method, arguments, self.refusal, self.mpi)
        call: Prepared | str
        try:
            call = method.prepare(self, *arguments)
        except Unsupported as reason:
            call = reason.args[0]
        except Exception:
            if method.name.islower():
                raise
            call = ""
        if not call:  # mpi4py has the right error for it, and raises that on this rank alone.
            return self.leave(method, arguments, "the arguments are not valid", self.mpi)
        if self.ring is None:
            self.open(self.mpi)
        return self.carry_out(method, arguments, call, False)

    def carry_out(
        self, method: Method, arguments: tuple[Any, ...], call: Prepared | str, background: bool
    ) -> Any:
        """Run `call` on the ring if all ranks can, or else on MPI."""
        ring, reason = self.ring, self.refusal
        if ring is not None:
            try:
                if type(call) is str or method.name in self.doubts:
                    reason = self._vote(ring, method, call)
                if reason is None:
                    rest = call[0](ring)  # type: ignore[operator]
            except Unsupported as seen_by_all:
                reason = seen_by_all.args[0]
            except (MismatchError, PeerError, ValueError, TypeError) as error:
                if isinstance(error, PeerError) and not error.rejections:
                    raise
            else:
                if reason is None:
                    return rest() if type(rest) is partial else None
            if reason is None:
                reason = settle(ring, describe(method, arguments, call))
                self.doubts[method.name] = _VOTES_AFTER_DOUBT
            if background and self.spare is None:
                self.spare = ring.to_mpi4py()
        assert reason is not None
        return self.leave(method, arguments, reason, self.spare if background else self.mpi)

    def leave(self, method: Method, arguments: tuple[Any, ...], reason: str, mpi: Any) -> Any:
        """Have MPI run the call. `reason` is for the profile, which wraps this."""
        return method.on_mpi(mpi, *arguments)

    def open(self, mpi: Any) -> None:
        """Make the ring, from the communicator or a duplicate. Collective."""
        ring = init(mpi, timeout=UNSET if os.getenv("MPICOLL_TIMEOUT") else None)
        others = sum(route.ring is not None for route in tuple(_routes.values()))
        if ring.allreduce(others, "max") < _MOST_RINGS:
            self.ring = ring
        else:
            ring.close()
            self.refusal = f"{_MOST_RINGS} other communicators have rings"

    def close(self) -> None:
        """Finish the nonblocking calls, and give up the ring."""
        if self.starter is not None:
            self.starter.join()
        if self.ring is not None:
            self.ring.close()
        if self.spare is not None:
            self.spare.free()
        if _routes.get(self.mpi.handle) is self:
            del _routes[self.mpi.handle]
        self.ring = self.starter = self.spare = None
        self.mpi, self.refusal = MPI.Intracomm(), "the communicator is freed"

    def _vote(self, ring: Communicator, method: Method, call: Prepared | str) -> str | None:
        """Why MPI is to run the call, or None if all ranks can run it, and on one dtype."""
        own, votes, name = self._own_vote, self._votes, method.name
        own[0], own[1] = method.number, 0 if isinstance(call, str) else NUMBERS[call[1]]
        ring.allgather(self._ballot, out=self._ballots)
        if votes != own * self.size:
            if votes[::2] != own[:1] * self.size:
                raise MismatchError("the ranks vote on different calls")
        elif own[1]:
            self.doubts[name] -= 1
            if not self.doubts[name]:
                del self.doubts[name]
            return None
        self.doubts[name] = _VOTES_AFTER_DOUBT
        if isinstance(call, str):
            return call
        return "another rank cannot run it" if 0 in votes[1::2] else DIFFERENT_TYPES


def route_of(comm: Any) -> Route:
    """The route of an intracommunicator. Local."""
    if (route := _routes.get(comm.handle)) is not None:
        return route
    mpi = MPI.Intracomm(comm)
    if not mpi:
        return Route(mpi, "the communicator is null")
    route = _routes[mpi.handle] = Route(mpi)
    if mpi != MPI.COMM_WORLD and mpi != MPI.COMM_SELF:
        mpi.Set_attr(_keyval(), route)
    return route


def close_route(comm: Any) -> None:
    """Close the route of a communicator that is about to be freed, if it has one."""
    if comm != MPI.COMM_WORLD and (route := _routes.get(comm.handle)) is not None:
        route.close()


@cache
def _keyval() -> int:
    """Closes the ring of a communicator that a C library, or mpi4py's own class, frees."""
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, route: route.close())
