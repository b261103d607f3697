"""One ring's members and health: who has left, and whether it is broken."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import CollectiveTimeoutError, MpicollError, PeerError, name_ranks
from ..settings import Settings
from . import mpi_link, state
from .family import Family, Member, abandoned
from .mailbox import Mailbox

_LEFT, _BROKE, _ASK, _ANSWER = range(4)

listening: dict[Family, dict[int, "Ring"]] = {}
"""By port, the rings that are open here or to which some member may still send."""
doomed: list[str] = []
"""Why this process cannot end through MPI_Finalize, which would wait for every rank."""


class Farewell(NamedTuple):
    calls: int
    sent: int


class Answer(NamedTuple):
    calls: int
    activity: str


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
        link = mpi_link.MpiLink(family, members, self.rank, settings.chunk(mpi_link.CHUNK_BYTES))
        self.mailbox = Mailbox(self.rank, [link] * self.size, self.state)
        self.left: dict[int, Farewell] = {}
        self.answers: dict[int, Answer] = {}
        self.closed = False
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

    def check(self) -> None:
        """Raise unless calls can be made."""
        if self.broken and self._failure is not None:
            kind, reason = self._failure
            raise kind(f"ring {self.ring_id} is broken: {reason}")
        if self.closed:
            raise MpicollError(f"ring {self.ring_id} is closed")

    def fail(self, error: BaseException) -> None:
        """Break the ring on all ranks, because `error` ended a call here."""
        if self._failure is not None or self.closed:
            return
        reason = f"{self.name(self.rank)} gave up with {error.__class__.__name__}"
        reason += f": {error}" if str(error) else ""
        shared = CollectiveTimeoutError if isinstance(error, CollectiveTimeoutError) else PeerError
        self.disable(type(error) if isinstance(error, MpicollError) else MpicollError, reason)
        self._tell(self.others, _BROKE, shared, reason)

    def disable(self, kind: type[MpicollError], reason: str) -> None:
        """Make every further call raise, here only."""
        if self._failure is None:
            self._failure = kind, reason
            doomed.append(f"ring {self.ring_id} is broken: {reason}")
            self._shut()

    def leave(self) -> None:
        """Close the ring here, and tell the others how far this rank got."""
        if self.closed:
            return
        broken, self.closed = self.broken, True
        if broken:
            return
        self._shut()
        for peer in self.others:
            farewell = Farewell(self.state[state.CALLS], self.mailbox.routes[peer].sent(peer))
            self._tell([peer], _LEFT, farewell)
        self.mailbox.route([])
        self._retire()

    def ask(self, ranks: Sequence[int]) -> None:
        """Have those of `ranks` that are waiting somewhere say where, in `answers`."""
        self.answers = {}
        self._tell(ranks, _ASK)

    def hear(self, notice: tuple, activity: object) -> None:
        """Act on a notice that came while this rank was doing `activity`."""
        kind, sender, *content = notice
        if kind == _LEFT:
            self.left[sender] = content[0]
            self._retire()
        elif kind == _BROKE:
            self.disable(*content)
        elif kind == _ANSWER:
            self.answers[sender] = content[0]
        elif not self.closed:
            self._tell([sender], _ANSWER, Answer(self.state[state.CALLS], str(activity)))

    def _tell(self, ranks: Sequence[int], kind: int, *content: object) -> None:
        # Even to those who left: they wait for the last member before they finalise.
        for rank in ranks:
            if kind in (_LEFT, _BROKE) or rank not in self.left:
                self.family.notify(self.members[rank], kind, self.rank, *content)

    def _shut(self) -> None:
        self.state[state.GATE] += 1
        if (unfinished := self.mailbox.shut()) is not None:
            abandoned.append(unfinished)

    def _retire(self) -> None:
        port = self.members[self.rank].port
        with self.family.lock:
            rings = listening.get(self.family, {})
            if self.closed and len(self.left) == len(self.others) and rings.get(port) is self:
                del rings[port]
                self.family.release_port(port)


def serve(activity: object) -> bool:
    """Hear notices and drain messages on every ring. Returns whether any message moved."""
    moved = False
    for family, rings in tuple(listening.items()):
        hear_notices(family, activity)
        for ring in tuple(rings.values()):
            try:
                moved |= ring.mailbox.progress(drain=True)
            except BaseException as error:
                ring.fail(error)
                raise
    return moved


def hear_notices(family: Family, activity: object) -> None:
    with family.lock:
        if family not in listening:
            return
        rings = listening[family]
        # A quick member can send a notice before this rank has finished making the ring.
        notices, family.early = [*family.early, *family.notices()], []
        for port, notice in notices:
            if port in rings:
                rings[port].hear(notice, activity)
            else:
                family.early.append((port, notice))
        if family.finished:
            del listening[family]
            family.mpi.Free()
