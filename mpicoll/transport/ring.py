"""One ring's members and health: who has left, and whether it is broken."""

import time
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from ..errors import CollectiveTimeoutError, MpicollError, PeerError, name_ranks
from ..settings import Settings
from . import losses, mpi_link, state, threads
from .family import Family, Member, abandoned
from .mailbox import Mailbox
from .pace import Pace

_FEW_RINGS = 16
_LEFT, _BROKE, _ASK, _ANSWER = range(4)

listening: dict[Family, dict[int, "Ring"]] = {}
"""By port, the rings that are open here or to which some member may still send."""
doomed: list[str] = []
"""Why this process cannot end through MPI_Finalize, which would wait for every rank."""
_rounds = Pace()


class Farewell(NamedTuple):
    calls: int
    sent: int
    receiving: bool
    """Whether the rank still has receives posted. If so, a last farewell follows."""
    cause: str | None
    """The kind of exception that made it leave."""


class Answer(NamedTuple):
    calls: int
    activity: str
    heard: float


class Ring:
    def __init__(
        self, family: Family, members: Sequence[Member], ring_id: int, settings: Settings
    ) -> None:
        self.family = family
        self.members = tuple(members)
        self.ring_id = ring_id
        self.settings = settings
        self.timeout = settings.timeout
        self.rank = [member.rank for member in members].index(family.rank)
        self.size = len(members)
        self.hosts = tuple(family.hosts[member.rank] for member in members)
        self.others = tuple(rank for rank in range(self.size) if rank != self.rank)
        self.state = array("q", [0] * state.WORDS)
        self.descriptions: dict[int, object] = {}
        """What recent signatures stand for, to be shown in errors."""
        chunk = settings.chunk(mpi_link.CHUNK_BYTES)
        link = mpi_link.MpiLink(family, members, self.rank, chunk, self.can_trust_receives)
        self.mailbox = Mailbox(self.rank, [link] * self.size, self.state)
        self.left: dict[int, Farewell] = {}
        self.answers: dict[int, Answer] = {}
        self.closed = False
        self.leaving = False
        """Whether the others have been told that this rank makes no more calls."""
        self.reported = False
        """Whether a call has raised because the ring is broken."""
        self._failure: tuple[type[MpicollError], str] | None = None
        with family.lock:
            listening.setdefault(family, {})[members[self.rank].port] = self

    def name(self, *ranks: int) -> str:
        return name_ranks(ranks, self.hosts)

    def enter(self, signature: int) -> None:
        """Count an agreement. The fast path does the same by itself."""
        self.state[state.CALLS] += 1
        self.state[state.HISTORY + self.state[state.CALLS] % state.HISTORY_LENGTH] = signature

    def last_calls(self) -> list[str]:
        """The latest collectives that this rank entered, oldest first."""
        return [str(self.descriptions.get(each, "a collective")) for each in self._history()]

    def prune_descriptions(self) -> None:
        known = self.descriptions
        self.descriptions = {each: known[each] for each in self._history() if each in known}

    def _history(self) -> list[int]:
        calls = self.state[state.CALLS]
        numbers = range(max(1, calls - state.HISTORY_LENGTH + 1), calls + 1)
        return [self.state[state.HISTORY + n % state.HISTORY_LENGTH] for n in numbers]

    @property
    def broken(self) -> bool:
        if self.state[state.ABANDONED]:
            self.fail(MpicollError("an exception ended a call midway"))
        return self._failure is not None

    @property
    def peers_failure(self) -> str | None:
        """Why the ring is broken, if that was not this rank's doing."""
        if self._failure is None or self._failure[1].startswith(self.name(self.rank)):
            return None
        return self._failure[1]

    def check(self) -> None:
        """Raise unless calls can be made."""
        if self.broken and self._failure is not None:
            kind, reason = self._failure
            self.reported = True
            if kind is CollectiveTimeoutError and self.peers_failure:
                reason += f". The last collectives of this rank: {'; '.join(self.last_calls())}"
            raise kind(f"ring {self.ring_id} is broken: {reason}")
        if self.closed:
            raise MpicollError(f"ring {self.ring_id} is closed")

    def can_trust_receives(self) -> bool:
        """Whether what MPI has delivered so far is what its senders meant to send.

        MPI goes on reading the array of a send that was abandoned, which its owner may then change.
        But the owner has first said that the ring is broken.
        """
        # Some libraries take in new messages only after a probe has failed.
        for _ in range(2):
            _hear_notices(self.family, f"a transfer on ring {self.ring_id}")
        return self._failure is None

    def fail(self, error: BaseException) -> None:
        """Break the ring on all ranks, because `error` ended a call here."""
        if self._failure is not None or self.leaving:
            return
        reason = f"{self.name(self.rank)} gave up with {error.__class__.__name__}"
        reason += f": {error}" if str(error) else ""
        self.disable(type(error) if isinstance(error, MpicollError) else MpicollError, reason)
        self._tell_failure()

    def dead(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose process can be seen to have ended without leaving."""
        processes, members = self.family.processes, self.members
        return [r for r in ranks if r not in self.left and processes[members[r].rank].has_died()]

    def loss(self) -> str | None:
        """Which ranks have died, or else why another has broken the ring."""
        dead = self.dead(self.others)
        return f"{self.name(*dead)} died" if dead else self.peers_failure

    def lose(self, reason: str) -> None:
        """Break the ring on all ranks, for a `reason` that was not this rank's doing."""
        if self._failure is None:
            self.disable(PeerError, reason)
            self._tell_failure()

    def give_up(self, error: BaseException) -> NoReturn:
        """`fail`, and raise `error`, or a PeerError in the place of one of MPI's own."""
        if isinstance(error, self.family.MPI.Exception):
            _fail_in_mpi(self.family, error, self)
            self.check()
        self.fail(error)
        raise error

    def disable(self, kind: type[MpicollError], reason: str) -> None:
        """Make every further call raise, here only."""
        if self._failure is None:
            self._failure = kind, reason
            # A rank that left in good order must not cut short the others' handling of the error.
            if not self.closed:
                doomed.append(f"ring {self.ring_id} is broken: {reason}")
                self._shut(self.mailbox.shut())

    def stop_messages(self) -> None:
        """Take the ring off the fast path, and wait until no thread is moving its messages."""
        if not self.broken:
            self._shut(self.mailbox.stop())

    def begin_leaving(self, cause: str | None) -> None:
        """Tell the others that this rank only waits for messages that it has asked for."""
        if not self.leaving and not self.broken:
            self.leaving = True
            self._say_farewell(True, cause)

    def leave(self, cause: str | None = None) -> None:
        """Close the ring here, and tell the others how far this rank got."""
        if self.closed:
            return
        self.stop_messages()
        self.closed = self.leaving = True
        self._tell_failure()  # Again, so that nobody takes this rank's leaving for the cause.
        self._say_farewell(False, cause)
        if self._failure is None:
            self.mailbox.route([])
            self._retire()

    @property
    def staying(self) -> list[int]:
        """The other ranks that may still use the ring."""
        return [rank for rank in self.others if rank not in self.left or self.left[rank].receiving]

    def ask(self, ranks: Sequence[int]) -> None:
        """Have those of `ranks` that are waiting somewhere say where, in `answers`."""
        self._tell(ranks, _ASK)

    def hear(self, notice: tuple, activity: object) -> None:
        """Act on a notice that came while this rank was doing `activity`."""
        kind, sender, *content = notice
        if kind == _LEFT:
            self.left[sender] = Farewell(*content)
            self._retire()
        elif kind == _BROKE:
            self.disable(*content)
        elif kind == _ANSWER:
            self.answers[sender] = Answer(content[0], content[1], time.monotonic())
        elif not self.closed:
            self._tell([sender], _ANSWER, self.state[state.CALLS], str(activity))

    def _say_farewell(self, receiving: bool, cause: str | None) -> None:
        # Ctrl-C can come between a failed agreement and the comparison that the others wait for.
        calls = self.state[state.CALLS] - self.state[state.DISAGREED]
        for peer in self.others:
            sent = 0 if self._failure else self.mailbox.routes[peer].sent(peer)
            self._tell([peer], _LEFT, calls, sent, receiving, cause)

    def _tell_failure(self) -> None:
        if self._failure is not None:
            kind, reason = self._failure
            shared = CollectiveTimeoutError if kind is CollectiveTimeoutError else PeerError
            self._tell(self.others, _BROKE, shared, reason)

    def _tell(self, ranks: Sequence[int], kind: int, *content: object) -> None:
        # Even to those who left: they wait for the last member before they finalise.
        for rank in ranks:
            if kind in (_LEFT, _BROKE) or rank not in self.left:
                self.family.notify(self.members[rank], kind, self.rank, *content)

    def _shut(self, unfinished: object) -> None:
        self.state[state.GATE] += 1
        if unfinished is not None:
            abandoned.append(unfinished)

    @threads.uses_mpi
    def _retire(self) -> None:
        if self.closed and self._failure is None and len(self.left) == len(self.others):
            port = self.members[self.rank].port
            with self.family.lock:
                rings = listening.get(self.family, {})
                if not self.staying and rings.get(port) is self:
                    del rings[port]
                    self.family.release_port(port)


def listening_rings() -> list[Ring]:
    return [ring for rings in tuple(listening.values()) for ring in tuple(rings.values())]


def serve(activity: object) -> bool:
    """Hear notices and drain messages on every ring. Returns whether anything moved."""
    return not threads.must_hand_over() and _serve(activity)


@threads.uses_mpi
def _serve(activity: object) -> bool:
    moved, rings = threads.run_handed(), listening_rings()
    # Of very many rings, those with no message under way are visited only now and then.
    began = _rounds.begin() if len(rings) > _FEW_RINGS else None
    is_round = len(rings) <= _FEW_RINGS or began is not None
    if is_round or len(listening) <= _FEW_RINGS:
        for family in tuple(listening):
            hear_notices(family, activity)
    for ring in rings if is_round else [ring for ring in rings if ring.state[state.MAIL]]:
        try:
            moved |= ring.mailbox.progress(True)
        except ring.family.MPI.Exception as error:
            # That ring's calls raise it. The caller may be waiting on a ring that is sound.
            _fail_in_mpi(ring.family, error, ring)
        except BaseException as error:
            ring.give_up(error)
    if began is not None and not moved:
        _rounds.end(began)
    return moved


def drive_mpi() -> bool:
    """Let MPI move the program's own transfers. Returns whether it seems to have some."""
    family = next(iter(tuple(listening)), None)
    return family is not None and not threads.must_hand_over() and family.drive()


def hear_notices(family: Family, activity: object) -> None:
    """Should MPI fail in this, the rings that it concerns are broken, and their calls raise."""
    try:
        _hear_notices(family, activity)
    except family.MPI.Exception as error:
        _fail_in_mpi(family, error, None)


def _fail_in_mpi(family: Family, error: Exception, caller: Ring | None) -> None:
    def listen() -> None:
        with suppress(family.MPI.Exception):
            _hear_notices(family, "a failed transfer")

    rings = [ring for ring in tuple(listening.get(family, {}).values()) if not ring.closed]
    losses.break_rings(error, rings, caller, listen)


@threads.uses_mpi
def _hear_notices(family: Family, activity: object) -> None:
    with family.lock:
        if family not in listening:
            return
        rings = listening[family]
        family.early.extend(family.notices())  # One by one, so that an error of MPI loses none.
        # A quick member can send a notice before this rank has finished making the ring.
        notices, family.early = family.early, []
        for port, notice in notices:
            if port in rings:
                rings[port].hear(notice, activity)
            else:
                family.early.append((port, notice))
        if family.finished:
            del listening[family]
            family.mpi.Free()
