"""The requests of queued collectives, and what MPI's waits and tests need in order to end them.

MPI spins in a wait, and so does a program that tests. Either would keep the core, or the GIL, from
the ring's thread for milliseconds.
"""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from mpi4py import MPI

from ..dispatch.work import Work

_wait, _test, _has_ended = MPI.Request.Wait, MPI.Request.Test, MPI.Request.Get_status


class CollectiveRequest(MPI.Request):
    """A request that any of MPI's waits and tests completes."""

    _number = 0
    """It grows from one request to the next."""
    _work: Work[None] | None = None
    """None while the ring is being made."""
    _begun: Work[Any] | None = None
    """The collective itself, if it was begun at once. `_work` then only reports its end."""
    _errors: Sequence[Exception] = ()

    def Wait(self, status: Any = None) -> Any:
        """Wait for the collective, running it on this thread if it has not begun."""
        if self._work is not None:
            self._work.wait()
            if not self._errors:
                return _wait(self, status)
        return _raising_own([self], _wait, self, status)

    def wait(self, status: Any = None) -> None:
        """As `Wait`."""
        self.Wait(status)

    def Test(self, status: Any = None) -> Any:
        """Whether the collective has ended."""
        self._advance()
        return _raising_own([self], _test, self, status)

    def test(self, status: Any = None) -> tuple[bool, None]:
        """As `Test`."""
        return self.Test(status), None

    def Get_status(self, status: Any = None) -> Any:
        """As `Test`, but the request stays active."""
        self._advance()
        return _has_ended(self, status)

    def _advance(self) -> bool:
        """Do what can be done without waiting. Returns whether it is known to have ended."""
        if self._work is None:
            time.sleep(1e-6)  # The starter needs the GIL many times; see `Work._make_way`.
            return False
        if self._begun is not None and self._begun._error is None:
            if self._begun.done() and self._begun._error is None:
                self._work.wait()
            return self._work._finished
        return self._work.done()


def _before_waiting_for_all(ours: list[CollectiveRequest], requests: Any) -> None:
    for request in ours:
        if request._work is not None:
            request._work.wait()


def _before_testing(ours: list[CollectiveRequest], requests: Any) -> None:
    # One that is under way holds up the later ones of its ring.
    held: set[Any] = set()
    for request in ours:
        stream = request._work and request._work._stream
        if stream not in held and not request._advance():
            held.add(stream)


def _before_waiting_for_any(ours: list[CollectiveRequest], requests: Any) -> None:
    active, works = [each for each in requests if each], [each._work for each in ours]
    if None in works or any(work and work._finished for work in works):
        return
    if len(ours) == len(active) and len({work and work._stream for work in works}) == 1:
        return _before_waiting_for_all([min(ours, key=lambda each: each._number)], ())
    with suppress(MPI.Exception):  # The wait will raise it.
        while not any(map(_has_ended, active)):
            _before_testing(ours, ())


COMPLETIONS = {
    "Waitall": _before_waiting_for_all,
    **dict.fromkeys(("Waitany", "Waitsome"), _before_waiting_for_any),
    **dict.fromkeys(("Testall", "Testany", "Testsome"), _before_testing),
}
COMPLETIONS |= {name.lower(): before for name, before in COMPLETIONS.items()}


def completing(name: str) -> Any:
    """One of `MPI.Request`'s class methods, with what `CollectiveRequest` adds to its own."""
    complete, before = getattr(MPI.Request, name), COMPLETIONS[name]

    @functools.wraps(complete)
    def method(cls: type, requests: Any, *args: Any, **kwargs: Any) -> Any:
        if CollectiveRequest not in map(type, requests):
            return complete(requests, *args, **kwargs)
        ours = [each for each in requests if type(each) is CollectiveRequest]
        if pending := list(filter(None, ours)):
            before(pending, requests)
        return _raising_own(ours, functools.partial(complete, requests, *args, **kwargs))

    return classmethod(method)


def _raising_own(
    requests: Iterable[CollectiveRequest], complete: Callable[..., Any], *arguments: Any
) -> Any:
    """Raise the error of a collective that this completes. MPI keeps a code for it, at most."""
    try:
        return complete(*arguments)
    finally:
        for request in requests:
            if request._errors and not request:
                error, request._errors = request._errors[0], ()
                raise error from None
