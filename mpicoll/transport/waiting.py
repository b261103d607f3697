"""The one way a rank waits: politely, serving its messages, and never for ever."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Generator, Sequence

from ..errors import CollectiveTimeoutError, PeerError
from ..runtime import watchdog
from . import state
from .census import Inquiry
from .mailbox import DRAIN_LIMIT
from .pace import IDLE_SHARE, LONG_WAIT, Thrift
from .ring import Ring, drive_mpi, long_waits, serve

_SPIN = 100e-6
_SLEEP_AFTER = 4e-3
_POLL_TIME = LONG_WAIT
"""For so long a rank with a core of its own stays awake in a call, as waking takes 50 µs."""
_POLL_REST = 1e-3
_DRIVE_SHARE = IDLE_SHARE
"""After that, how much of a core may go to the program's own MPI transfers."""
_WAIT_SHARE = _DRIVE_SHARE + IDLE_SHARE
_SLEEP_SHARE = 32
"""A sleep lasts this fraction of the wait so far."""
_LONGEST_SLEEP = 10e-3
_FLUSH_AFTER = 0.02
"""Should the awaited rank end the job, what this one has printed must be out by then."""
_LIVENESS_PERIOD = 0.25
_DEFERENCE = 10.0
"""How long a rank whose time is up leaves it to a lower one to find out who is missing."""

# Through ctypes, because os.sched_yield keeps the GIL.
yield_core = ctypes.CDLL(None).sched_yield


class Backoff:
    """Idles for longer the longer nothing happens, so the delay it adds stays in proportion."""

    main_sleeps = False
    """Whether the main thread is asleep in a wait."""

    def __init__(self, ring: Ring | None = None) -> None:
        """With a `ring`, the wait is for its ranks, and ends as soon after their news as it can."""
        self.since = self._active = self._moved = time.monotonic()
        self._has_flushed, self._driven = False, 0.0
        self._thrift = Thrift(_WAIT_SHARE)
        self._doorbell = ring and ring.doorbell
        # Any other thread may share its core with the program's own work.
        self._is_main = is_main = threading.get_ident() == threading.main_thread().ident
        self._poll_time = _POLL_TIME if ring and is_main and not ring.family.crowded else 0.0

    def restart(self) -> None:
        self.since = self._active = self._moved = time.monotonic()
        self._has_flushed, self._driven = False, 0.0

    @property
    def waited(self) -> float:
        return time.monotonic() - self.since

    @property
    def may_sleep(self) -> bool:
        now = time.monotonic()
        return now - self._active >= _SLEEP_AFTER and now - self.since >= self._poll_time

    def spin(self, ring: Ring) -> bool:
        """Whether the wait is still so short that the caller is to poll again at once."""
        if self.waited >= _SPIN:
            return False
        if ring.family.crowded:
            yield_core()
        return True

    def idle(self, activity: object, chore: Callable[[], object] = bool) -> None:
        """Do `chore`, serve all rings once, and give up the core if that moved nothing."""
        began, sleeps, doorbell = time.monotonic(), self.may_sleep, self._doorbell
        ticket = doorbell.arm() if doorbell and sleeps else 0
        chore()
        if self._serve(activity, began, sleeps):
            return
        if not sleeps:
            yield_core()
            return
        try:
            if self._is_main:
                Backoff.main_sleeps = True
            if doorbell:
                doorbell.sleep(ticket, self._rest(began))
            else:
                time.sleep(self._rest(began))
        finally:
            if self._is_main:
                Backoff.main_sleeps = False

    def _serve(self, activity: object, began: float, may_rest: bool) -> bool:
        """Whether anything moved."""
        if not self._has_flushed and began - self.since >= _FLUSH_AFTER:
            self._has_flushed = True
            watchdog.flush_output()
        is_early, drove = began - self.since < _POLL_TIME, False
        # That MPI has work is only a guess, which must not keep a long wait from sleeping.
        budget = (began - self.since - _POLL_TIME) * _DRIVE_SHARE
        if may_rest and (is_early or self._driven < budget):
            drove = drive_mpi()
        if moved := serve(activity):
            self._active = self._moved = began
        elif not is_early:
            self._active = self._moved  # So the guesses of the first second shorten no sleep.
            self._driven += (time.monotonic() - began) * drove
        elif drove:
            self._active = began
        return moved or drove

    def _rest(self, began: float) -> float:
        """How long to rest after a fruitless turn that started at `began`."""
        rest = min((began - self._active) / _SLEEP_SHARE, _LONGEST_SLEEP)
        return max(rest, self._thrift.least_rest(self._active))


class Wait(Backoff):
    """Waiting for other ranks in a collective."""

    def __init__(self, ring: Ring, missing: Callable[[], Sequence[int]] | None = None) -> None:
        """`missing` gives the ranks that hold this one up, where that is known."""
        super().__init__(ring)
        self.ring = ring
        self._missing = missing or (lambda: ring.others)
        self._checked = self.since
        self._inquiry: Generator[None, None, None] | None = None
        self._report_at = watchdog.REPORT_AFTER

    def __str__(self) -> str:
        return f"{(self.ring.last_calls() or ['start-up'])[-1]} on ring {self.ring.ring_id}"

    def restart(self) -> None:
        super().restart()
        self._inquiry, self._report_at = None, watchdog.REPORT_AFTER

    def until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.pause()

    def pause(self) -> None:
        """Call between polls. Raises, and breaks the ring, once waiting is in vain."""
        if not self.spin(self.ring):
            self.linger()

    def linger(self) -> None:
        """`pause`, for a caller that has done its own spinning."""
        try:
            self.idle(self)
        except BaseException as error:
            self.ring.give_up(error)
        self.check()

    def take_turn(self) -> float:
        """`linger`, for compiled code, which rests by itself. Returns for how many seconds."""
        began = time.monotonic()
        try:
            moved = self._serve(self, began, True)
        except BaseException as error:
            self.ring.give_up(error)
        self.check()
        if moved or (self._active != self.since and began - self._active < _SLEEP_AFTER):
            return 0.0  # More may follow of what has just moved.
        return max(self._rest(began), 0.0 if self.may_sleep else _POLL_REST)

    def check(self) -> None:
        """Raise, and break the ring, if waiting is in vain."""
        try:
            self.ring.check_health()
            if gone := self._gone():
                cause = self.ring.left[gone[0]].cause
                how = f"closed it during {cause}" if cause else "closed it or exited"
                raise PeerError(
                    f"{self}: {self.ring.name(*gone)} left the ring ({how}) while "
                    f"{self.ring.name(self.ring.rank)} was waiting for it"
                )
            now = time.monotonic()
            if now - self._checked >= _LIVENESS_PERIOD:
                self._checked = now
                self._check_alive()
            if now - self.since >= _LIVENESS_PERIOD:
                self._watch()
            self._check_time(now - self.since)
        except BaseException as error:
            self.ring.give_up(error)

    def _gone(self) -> list[int]:
        calls = self.ring.state[state.CALLS]
        return [rank for rank, farewell in tuple(self.ring.left.items()) if farewell.calls < calls]

    def _is_here(self, calls: int) -> bool:
        """Whether a rank that answers after entering `calls` agreements is not at fault."""
        return calls >= self.ring.state[state.CALLS]

    def _check_alive(self) -> None:
        if dead := self.ring.dead(self._missing()):
            raise PeerError(f"{self}: {self.ring.name(*dead)} died (its process is gone)")

    def _watch(self) -> None:
        """Make sure of hearing that a rank has left. In a collective its neighbours will tell."""
        ring = self.ring
        if ring.topology.radix and not self._is_here(ring.state[state.CALLS]):
            missing = self._missing()
            for rank in [r for r in missing if r not in ring.left][:1] or missing[:1]:
                ring.watch(rank)

    def _check_time(self, waited: float) -> None:
        if waited >= min(_LIVENESS_PERIOD, watchdog.REPORT_AFTER / 2):
            long_waits[self] = None
        if self._inquiry is None and (waited >= self._report_at or self._is_overdue(0)):
            self._inquiry = self._inquire()
        if self._inquiry is not None and next(self._inquiry, True):
            self._inquiry = None

    def _is_overdue(self, seconds: float) -> bool:
        return self.ring.timeout is not None and self.waited >= self.ring.timeout + seconds

    def _inquire(self) -> Generator[None, None, None]:
        """Find out who is missing. Then raise, or report unless a lower rank will."""
        ring, involved = self.ring, self._involved()
        # Should the lower rank's wait end first, this one's is reported after all.
        self._report_at = 2 * (self.waited + watchdog.REPORT_AFTER + _DEFERENCE)
        is_overdue = self._is_overdue(0)
        if ring.topology.radix and (not is_overdue or len(involved) > 1):
            below = [rank for rank in ring.topology.neighbours(ring.rank) if rank < ring.rank]
            inquiry = yield from self._ask(below)
            if any(answer.shares_stall for answer in inquiry.answers.values()):
                if not is_overdue:
                    return
                while self._is_overdue(0) and not self._is_overdue(_DEFERENCE):
                    yield
        inquiry = yield from self._ask(involved if is_overdue else ring.others)
        blame = self._blame(self._missing(), inquiry) or self._blame(involved, inquiry)
        blame = f"waiting for {blame}" if blame else "and no rank is missing"
        if ring.mailbox.is_full:
            blame += f"; messages that no recv asks for exceed {DRAIN_LIMIT >> 30} GiB here"
        if self._is_overdue(0):
            raise CollectiveTimeoutError(
                f"{self}: no progress for {ring.timeout:g} s on {ring.name(ring.rank)}, "
                f"{blame}. Its last collectives, oldest first: "
                f"{'; '.join(ring.last_calls()) or 'none'}. If the job is only slow, raise "
                "comm.timeout or MPICOLL_TIMEOUT"
            )
        fellows = [rank for rank, answer in inquiry.answers.items() if answer.shares_stall]
        if all(rank > ring.rank for rank in fellows):
            self._report_at = math.inf
            also = f"; {len(fellows) + 1} of the ring's {ring.size} ranks are waiting" * any(
                fellows
            )
            where = f"{ring.name(ring.rank)} has been in {self}"
            watchdog.say(f"{where} for {self.waited:.0f} s, {blame}{also}")

    def _ask(self, ranks: Sequence[int]) -> Generator[None, None, Inquiry]:
        inquiry = self.ring.ask(ranks, self.waited)
        while not inquiry.is_over:
            yield
        return inquiry

    def _involved(self) -> Sequence[int]:
        """The ranks that may be holding up those that hold this one up."""
        return self.ring.others

    def _blame(self, suspects: Sequence[int], inquiry: Inquiry) -> str:
        ring = self.ring
        by_activity: dict[str, list[int]] = {}
        for rank in suspects:
            if (answer := inquiry.answers.get(rank)) is None:
                if rank not in ring.left and rank != ring.rank:
                    by_activity.setdefault("busy outside mpicoll, or stalled", []).append(rank)
            elif not self._is_here(answer.calls):
                by_activity.setdefault(f"in {answer.activity}", []).append(rank)
        return " and ".join(f"{ring.name(*ranks)} ({what})" for what, ranks in by_activity.items())
