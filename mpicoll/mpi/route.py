"""An MPI communicator's ring, and the way of each call to that or to MPI."""

import atexit
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..communicator import Communicator
from ..dispatch.work import first_to_end
from ..errors import MismatchError, PeerError
from ..kernels.strings import Carrier
from ..settings import UNSET
from ..world import init
from . import shortcuts
from .arrays import Prepared, as_root
from .buffers import OPAQUE, Unsupported
from .calls import NONBLOCKING, ON_ARRAYS, ON_OBJECTS, Method
from .extensions import LOADED, PATIENCE
from .settlement import describe, settle
from .voting import Poll

DISAGREEMENTS = (MismatchError, PeerError, ValueError, TypeError)
"""What a failed agreement raises, on one rank or another."""
INVALID = "the arguments are not valid"
_ENDING = "the program is ending"
_BESIDE_EXTENSION = np.zeros(3, OPAQUE)
"""Like no ballot, and no data of the program's."""
_MOST_RINGS = 128
"""Each ring takes two of MPI's communicators, of which MPICH has 2048 for the whole program."""


routes: dict[int, "Route"] = {}
"""By MPI handle, since many objects of mpi4py's can stand for one communicator."""
direct: dict[str, shortcuts.Runners] = {name: {} for name in ON_ARRAYS}
"""By name, the runners of the communicators that have a ring and no starter."""
beginners: dict[str, shortcuts.Runners] = {name: {} for name in ON_ARRAYS}
"""Likewise for the nonblocking forms, where `Route.begin` is allowed and no vote is needed."""
Turn = tuple[Communicator, Any, Carrier]
turns: dict[str, dict[int, Turn]] = {name: {} for name in ON_OBJECTS}
"""Likewise for the lower-case calls, what `Route.turn` has given."""
this_thread = threading.local()
"""Has `refusal` while the communicators that it uses are not the program's."""
_is_ending = False
_lock_of: Any = getattr(MPI, "_comm_lock", lambda comm, name: nullcontext())
"""The lock with which mpi4py has threads take turns in a lower-case collective."""


class Route:
    def __init__(self, mpi: Any, refusal: str | None) -> None:
        self.mpi = mpi
        self.refusal = refusal
        """Why MPI runs every call."""
        self.rank: int = 0 if refusal else mpi.rank
        self.size: int = 0 if refusal else mpi.size
        self.ring: Communicator | None = None
        self.starter: Any = None
        """Runs the nonblocking calls while it makes the ring."""
        self.is_beside_extension = False
        """Whether MPI keeps the nonblocking calls; see `extensions`."""
        self.posts_at_once = False
        """Whether it also gets them on the caller's thread, as none is queued ahead."""
        self.spare: Any = None
        """A duplicate, on which a background thread calls MPI."""
        self.begin: Callable[..., Any] | None = None
        """Begins a nonblocking call in compiled code, if it can; see `nonblocking.allow_begin`."""
        self._blocking = Poll(self.size, partial(self._forget, direct))
        self._background = Poll(self.size, partial(self._forget, beginners))

    def run(self, method: Method, arguments: tuple[Any, ...]) -> Any:
        """Run a blocking collective."""
        if self.starter is not None:
            self.join_starter()
        if self.refusal:
            return self.leave(method, arguments, self.refusal, self.mpi)
        if (call := self.prepare(method, arguments)) is INVALID:
            # mpi4py has the right error for it, and raises that on this rank alone.
            return self.leave(method, arguments, INVALID, self.mpi)
        if self.ring is None:
            self.open(self.mpi)
        handle, runners = self.mpi.handle, direct[method.name]
        if self.ring is not None and handle not in runners:
            runners[handle] = shortcuts.for_blocking(self.ring, method, self._blocking)
        return self.carry_out(method, arguments, call, False)

    def offer_beginner(self, method: Method) -> None:
        """Let the next nonblocking calls of this name go to `begin`, if that is allowed."""
        handle, runners, ring = self.mpi.handle, beginners[method.name], self.ring
        if ring is not None and (begin := self.begin) is not None and handle not in runners:
            runners[handle] = shortcuts.for_nonblocking(ring, method, begin, runners, handle)
            # Checked afterwards, as the ring's thread may change these at any moment.
            is_barred = self.refusal or self.is_beside_extension or self.begin is None
            if is_barred or method.name in self._background.doubts:
                runners.pop(handle, None)

    def turn(self, name: str) -> Turn | None:
        """For a lower-case call the ring, the lock to hold and the carrier; None for MPI."""
        with (lock := nullcontext() if self.refusal else _lock_of(self.mpi, name)):
            if self.starter is not None:
                self.join_starter()
            if self.ring is None and not self.refusal:
                self.open(self.mpi)
        if self.ring is None or self.refusal:
            return None
        carry = self.ring._engine.channel.carrier(self.ring._run_for_mpi)
        turn = turns[name][self.mpi.handle] = self.ring, lock, carry
        return turn

    def join_starter(self) -> None:
        self.starter.join()
        self.starter = None

    def prepare(self, method: Method, arguments: tuple[Any, ...]) -> Prepared | str:
        """The call for the ring, or why this rank has none. Local."""
        try:
            if method.root_at:  # It is always the last.
                arguments = *arguments[:-1], as_root(self, arguments[-1])
            return method.prepare(self, *arguments)
        except Unsupported as reason:
            return str(reason)
        except MemoryError:
            return "there is no memory for a copy"
        except Exception:
            return INVALID

    def carry_out(
        self, method: Method, arguments: tuple[Any, ...], call: Any, background: bool
    ) -> Any:
        """Run what `prepare` gave on the ring if all ranks can, or else on MPI."""
        if background and self.is_beside_extension:
            return self._leave_later(method, arguments, LOADED)
        if (ring := self.ring) is None:
            reason = self.refusal
        else:
            poll = self._background if background else self._blocking
            reason = None
            try:
                if type(call) is str or method.name in poll.doubts:
                    reason = poll.vote_on(ring, method, arguments, call)
                if reason is None:
                    call[0](ring)
                    return None
            except DISAGREEMENTS as error:
                reason = self._settle(poll, method, arguments, call, error)
        if background:
            return self._leave_later(method, arguments, reason)
        return self.leave(method, arguments, reason, self.mpi)

    def recover(self, method: Method, arguments: tuple[Any, ...], error: Exception) -> Any:
        """Go on with a call that was given to the ring unchecked, and ended in `error`."""
        call = self.prepare(method, arguments)
        reason = self._settle(self._blocking, method, arguments, call, error)
        return self.leave(method, arguments, reason, self.mpi)

    def conclude(self, method: Method, begun: Any, arguments: tuple[Any, ...]) -> None:
        """In the background, go on from what `begin` gave: a `Work`, or the ring's arguments."""
        assert self.ring is not None
        is_waiting = type(begun) is tuple
        if is_waiting and (self.is_beside_extension or method.name in self._background.doubts):
            self.carry_out(method, arguments, self.prepare(method, arguments), True)
            return
        try:
            self.ring._stream.call(self.ring._engine.run, *begun) if is_waiting else begun.wait()
        except DISAGREEMENTS as error:
            call = self.prepare(method, arguments)
            reason = self._settle(self._background, method, arguments, call, error)
            self._leave_later(method, arguments, reason)

    def stand_aside(self, method: Method, arguments: tuple[Any, ...]) -> None:
        """Give MPI the nonblocking calls from this one on. Ranks with no extension will follow."""
        ring: Any = self.ring

        def tell_others() -> None:
            try:
                ring.allgather(_BESIDE_EXTENSION)
            except DISAGREEMENTS as error:
                self._settle(self._background, method, arguments, LOADED, error)

        if first_to_end([work := ring._stream.submit(tell_others, None, True)], PATIENCE):
            work.wait()
        self._keep_off_ring()

    def forget_begin(self) -> None:
        self.begin = None
        self._forget(beginners)

    def _keep_off_ring(self) -> None:
        self.is_beside_extension = True
        self.forget_begin()

    def _leave_later(self, method: Method, arguments: tuple[Any, ...], reason: Any) -> Any:
        if reason != LOADED:
            return self.leave(method, arguments, reason, self.spare)
        self._keep_off_ring()
        # Other ranks may have posted it themselves.
        return self.leave(NONBLOCKING[method.name], arguments, LOADED, self.spare).Wait()

    def leave(self, method: Method, arguments: tuple[Any, ...], reason: Any, mpi: Any) -> Any:
        """Have MPI run the call. `reason` is for the profile, which wraps this."""
        return method.on_mpi(mpi, *arguments)

    def open(self, mpi: Any) -> None:
        """Make the ring, from the communicator or a duplicate. Collective."""
        ring = init(mpi, timeout=UNSET if os.getenv("MPICOLL_TIMEOUT") else None)
        _watch_finalize()
        others = sum(route.ring is not None for route in tuple(routes.values()))
        private = ring._ring.family.mpi
        # All ranks are here, and the ring would first have to plan the call.
        if most_of(private, others) < _MOST_RINGS:
            self.ring, self.spare = ring, self.spare or private.Dup()
        else:
            ring.close()
            self.refusal = f"{_MOST_RINGS} other communicators have rings"

    def forget_shortcuts(self) -> None:
        for tables in (direct, beginners, turns):
            self._forget(tables)

    def _forget(self, tables: Mapping[str, dict[int, Any]]) -> None:
        handle = self.mpi.handle
        for table in tables.values():
            table.pop(handle, None)

    def close(self) -> None:
        """Finish the nonblocking calls, and give up the ring."""
        if routes.get(self.mpi.handle) is self:
            del routes[self.mpi.handle]
            self.forget_shortcuts()
            if self.starter is not None:
                self.starter.join()
            if self.ring is not None:
                self.ring.close()
            if self.spare is not None:
                self.spare.free()

    def _settle(
        self, poll: Poll, method: Method, arguments: tuple[Any, ...], call: Any, error: Exception
    ) -> str:
        if isinstance(error, PeerError) and not error.rejections:
            raise error
        assert self.ring is not None
        reason = settle(self.ring, describe(method, arguments, call))
        poll.doubt(method.name)
        return reason


def most_of(comm: Any, number: int) -> int:
    """The greatest of the ranks' numbers, by MPI itself."""
    found = np.array([number], np.intc)
    ON_ARRAYS["Allreduce"].on_mpi(comm, MPI.IN_PLACE, found, MPI.MAX)
    return int(found[0])


def close_route(comm: Any) -> None:
    """Before `comm` is freed. MPI itself may call back much later, from anywhere."""
    if comm != MPI.COMM_WORLD and (route := routes.get(comm.handle)) is not None:
        route.close()


def route_of(comm: Any) -> Route:
    """The route of a communicator. Local."""
    if (route := routes.get(comm.handle)) is not None:
        return route
    mpi = MPI.Comm(comm)
    if not mpi or not MPI.Is_initialized() or MPI.Is_finalized() or _is_ending:
        return Route(comm, _ENDING if _is_ending else "the communicator is null, or of a session")
    if mpi.Is_intra():
        mpi = MPI.Intracomm(mpi)
    route = routes[mpi.handle] = Route(mpi, getattr(this_thread, "refusal", None) or _refusal(mpi))
    if mpi != MPI.COMM_WORLD and mpi != MPI.COMM_SELF:
        mpi.Set_attr(_keyval(), route)
    return route


def _refusal(mpi: Any) -> str | None:
    if mpi.Is_inter():
        return "it is an intercommunicator"
    if mpi.size == 1:
        return "the communicator has one rank"
    group, world = mpi.Get_group(), MPI.COMM_WORLD.Get_group()
    has_strangers = MPI.UNDEFINED in group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    return "some ranks are of another job, which need not run mpicoll" if has_strangers else None


@cache
def _keyval() -> int:
    """Closes the ring of a communicator, whoever frees that."""
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, route: route.close())


@cache
def _watch_finalize() -> None:
    # MPI_Finalize deletes the newest attribute first, so this runs before the rings are left.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _end()), True)


@atexit.register
def _end() -> None:
    """The rings are about to be left, but exit handlers and finalizers may still make calls."""
    global _is_ending
    _is_ending = True
    for route in tuple(routes.values()):
        route.refusal, route.starter = route.refusal or _ENDING, None
        route.forget_shortcuts()
