"""How a ring's ranks come to know that they are in the same call, or why they are not.

Each meeting carries a signature. A rank that has none to propose, or that has met the others in
vain at any stage, asks them to compare requests. They then raise together, or go on together.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from ..errors import MismatchError, PeerError
from ..kernels.channel import Channel
from ..kernels.prepared import HISTORY_LENGTH, PlanCache, PreparedCall
from ..transport.group import RingGroup
from ..transport.state import CALLS, DISAGREED, NO_PLAN
from . import numbers, requests
from .requests import Request, sign

T = TypeVar("T")


class InStep(Exception):
    """Carries an error that every rank knows of, and that so leaves the ring working."""


class Agreement:
    def __init__(self, group: RingGroup, channel: Channel, cache: PlanCache) -> None:
        self._group, self._ring, self._channel, self._cache = group, group.ring, channel, cache
        self._ring.last_calls = self._last_calls

    def guarded(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do `work`. Any error but one that all ranks know of breaks the ring."""
        self._ring.check()
        try:
            return work(*arguments)
        except InStep as signal:
            error = signal.args[0]
            self._ring.shared_errors += 1
        except BaseException as failure:
            self._ring.give_up(failure)
        try:
            raise error
        finally:
            del error

    def enter(self, call: PreparedCall | Request, shape: Sequence[int] = ()) -> bool:
        """Count a call. False if compiled code has done so, and met the other ranks in vain."""
        state = self._ring.state
        if state[DISAGREED]:
            state[DISAGREED] = 0
            return False
        state[CALLS] += 1
        slot = state[CALLS] % HISTORY_LENGTH
        self._cache.history[slot] = call
        if shape:
            self._cache.shapes[slot, : len(shape)] = shape
        return True

    def meet(self, request: Request, then: Callable[[], T], signature: int) -> T:
        if not (self.enter(request) and self._channel.agree(signature or sign(request.essence()))):
            self.compare(request)
        return then()

    def compare(self, request: Request) -> tuple[Request, list[Request]]:
        """This rank's request as the others' complete it, and all of them. Or raise on all."""
        everyone = self._gather(request)
        try:
            alike = numbers.promoted(everyone)
            return requests.reconcile(alike, self._ring.rank, self._ring.hosts), everyone
        except (MismatchError, PeerError) as error:
            raise InStep(error) from None

    def reject(self, name: str, error: Exception, has_entered: bool = False) -> NoReturn:
        request = Request(name, error=f"{type(error).__name__}: {error}")
        if not has_entered:
            self.enter(request)
        self._gather(request)
        if type(error) in (TypeError, ValueError) and not str(error).startswith(name):
            error.args = (f"{name}: {error}",)
        raise InStep(error)

    def _gather(self, request: Request) -> list[Request]:
        # Others may have a meeting or two to go before they give up as well.
        while not self._channel.agree(NO_PLAN):
            pass
        return [Request(*each) for each in self._group.allgather_object(tuple(request))]

    def _last_calls(self) -> list[str]:
        """The latest collectives that this rank entered, oldest first."""
        calls, described = self._ring.state[CALLS], []
        for number in range(max(1, calls - HISTORY_LENGTH + 1), calls + 1):
            call = self._cache.history[slot := number % HISTORY_LENGTH]
            if isinstance(call, PreparedCall):
                shape = tuple(self._cache.shapes[slot, : len(call.request.shape or ())].tolist())
                known = (
                    {"shape": shape} if call.routing.has_input else {"dtype": None, "device": None}
                )
                call = call.request._replace(counts=None, **known)
            described.append(str(call or "a collective"))
        return described
