"""One ring's members and health: who has left, and whether it is broken."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol
from weakref import WeakKeyDictionary

from ..errors import CollectiveTimeoutError, MpicollError, PeerError, name_ranks
from ..settings import Settings
from . import census, farewells, losses, state, threads
from .family import Family, Member, abandoned
from .mailbox import Chase, Mailbox
from .pace import Pace
from .topology import Topology

_FEW_RINGS = 16
_BROKE, _CHASE = "broke", "chase"
_SAME_STALL = 30.0
"""Waits on one ring that began within so many seconds are reported as one."""

listening: dict[Family, dict[int, "Ring"]] = {}
"""By port, the rings that are open here or to which some member may still send."""
doomed: list[str] = []
"""Why this process cannot end through MPI_Finalize, which would wait for every rank."""
long_waits: "WeakKeyDictionary[Waiter, None]" = WeakKeyDictionary()
_asking: dict["Ring", None] = {}
_rounds = Pace()


class Doorbell(Protocol):
    """A sleep that ends as soon as a rank of this host has news."""

    def arm(self) -> int:
        """The ticket for `sleep`. Poll between the two."""

    def sleep(self, ticket: int, seconds: float) -> None: ...


class Waiter(Protocol):
    ring: "Ring"

    @property
    def waited(self) -> float: ...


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
        self.last_calls: Callable[[], list[str]] = list
        """The latest collectives that this rank entered, oldest first."""
        self.mailbox = Mailbox(self)
        post = partial(_post, family, self.members, self.rank)
        topology = Topology.of(self.size, settings.radix)
        self._farewells = farewells.Farewells(self.rank, topology, post)
        self.left = self._farewells.left
        """The farewells heard so far. In a large ring, only `watch` makes sure of one."""
        self.doorbell: Doorbell | None = None
        self.probed: frozenset[str] = frozenset()
        """The backends that every member is known to have, from this ring or its parent."""
        self.closed = False
        self.admits: Callable[[], bool] | None = None
        """While a close has been put off: whether the caller's call began before it."""
        self.leaving = False
        """Whether the others have been told that this rank makes no more calls."""
        self.reported = False
        """Whether a call has raised because the ring is broken."""
        self.shared_errors = 0
        """How many calls have ended in an error that all ranks know of."""
        self._failure: tuple[type[MpicollError], str] | None = None
        with family.lock:
            listening.setdefault(family, {})[members[self.rank].port] = self

    @property
    def topology(self) -> Topology:
        return self._farewells.topology

    def drop_forced_radix(self) -> None:
        """For a ring that could not be made, as its members may differ in their settings."""
        self._farewells.topology = Topology.of(self.size)

    def name(self, *ranks: int) -> str:
        return name_ranks(ranks, self.hosts)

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
        if self._failure is not None or self.closed or self.state[state.ABANDONED]:
            self.check_health()
        if self.admits is not None and not self.admits():
            raise MpicollError(f"ring {self.ring_id} is closed")

    def check_health(self) -> None:
        """Raise unless a call that is under way can go on."""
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
        self._tell_failure(self.others)

    def dead(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose process can be seen to have ended without leaving."""
        processes, members = self.family.processes, self.members
        if self.closed:  # Ranks that owe this one no farewell may by now have ended in good order.
            ranks = set(ranks).intersection(self.topology.neighbours(self.rank))
        return [r for r in ranks if r not in self.left and processes[members[r].rank].has_died()]

    def loss(self) -> str | None:
        """Which ranks have died, or else why another has broken the ring."""
        dead = self.dead(self.others)
        return f"{self.name(*dead)} died" if dead else self.peers_failure

    def lose(self, reason: str) -> None:
        """Break the ring on all ranks, for a `reason` that was not this rank's doing."""
        if self._failure is None:
            self.disable(PeerError, reason)
            self._tell_failure(self.others)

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
        # Again, so that nobody takes this rank's leaving for the cause.
        self._tell_failure(self.topology.neighbours(self.rank))
        self._say_farewell(False, cause)
        if self._failure is None:
            self._locked(self.retire)

    @property
    def staying(self) -> list[int]:
        """The other ranks that may still use the ring."""
        return [rank for rank in self.others if self._farewells.is_staying(rank)]

    def spread_farewells(self, is_last: bool) -> None:
        """Call again and again while the process is ending, the last time with `is_last`."""
        self._locked(self._farewells.spread, is_last)

    def correspondents(self) -> list[int]:
        """The family's ranks that may yet send this one a notice on this ring."""
        partners = [rank for rank in self.others if self.mailbox.has_heard_from(rank)]
        return [self.members[rank].rank for rank in self._farewells.audience(partners)]

    def watch(self, rank: int) -> None:
        """See to it that `left` gets the next farewell of `rank`."""
        self._locked(self._farewells.watch, rank)

    def ask(self, ranks: Sequence[int], waited: float) -> census.Inquiry:
        """Have those of `ranks` that are waiting somewhere say where."""
        present = [rank for rank in ranks if rank not in self.left]
        inquiry: census.Inquiry = self._locked(self._census.ask, present, waited)
        _asking[self] = None
        return inquiry

    def tell_mailbox(self, rank: int, chase: Chase) -> None:
        if not self.closed:
            self._tell([rank], _CHASE, *chase)

    def hear(self, notice: tuple, activity: object) -> None:
        """Act on a notice that came while this rank was doing `activity`."""
        sender, kind, *content = notice
        if kind in farewells.KINDS:
            self._farewells.hear(sender, kind, *content)
        elif kind == _BROKE:
            self.disable(*content)
        elif kind == _CHASE:
            self.mailbox.hear(activity, sender, Chase(*content))
        elif not self.closed:
            self._census.hear(sender, kind, content, partial(self._answer, activity))
            _asking[self] = None
        self._farewells.heard += self._farewells.counts(kind)

    def advance_census(self) -> None:
        if not self.closed:
            self._census.advance()
        if self.closed or not self._census.under_way:
            _asking.pop(self, None)

    @cached_property
    def _census(self) -> census.Census:
        return census.Census(self.rank, self.topology.radix, self._tell)

    def _answer(self, activity: object, waited: float) -> census.Answer:
        waits = [wait for ref in long_waits.keyrefs() if (wait := ref()) and wait.ring is self]
        shares = any(abs(wait.waited - waited) < _SAME_STALL for wait in waits)
        return census.Answer(self.state[state.CALLS], str(activity), shares)

    def _say_farewell(self, receiving: bool, cause: str | None) -> None:
        # Ctrl-C can come between a failed agreement and the comparison that the others wait for.
        calls = self.state[state.CALLS] - self.state[state.DISAGREED]
        peers = () if self._failure else self.others
        sent = {peer: count for peer in peers if (count := self.mailbox.sent(peer))}
        self._locked(self.family.take_in_notices)
        self._locked(self._farewells.say, calls, sent, receiving, cause)

    def _tell_failure(self, ranks: Iterable[int]) -> None:
        # Even to those who left: they wait for the last member before they finalise.
        if self._failure is not None:
            kind, reason = self._failure
            shared = CollectiveTimeoutError if kind is CollectiveTimeoutError else PeerError
            self._locked(self._farewells.tell, ranks, _BROKE, shared, reason)

    def _tell(self, ranks: Iterable[int], kind: str, *content: object) -> None:
        present = [rank for rank in ranks if rank not in self.left]
        self._locked(self._farewells.tell, present, kind, *content)

    @threads.uses_mpi
    def _locked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.family.lock:
            return function(*arguments)

    def _shut(self, unfinished: object) -> None:
        self.state[state.SHUT] = 1
        self.state[state.GATE] += 1
        if unfinished is not None:
            abandoned.append(unfinished)

    def retire(self) -> None:
        """Give back the port if nothing more can come to it. Needs the family's lock."""
        if self.closed and self._failure is None and self._farewells.are_complete:
            port, rings = self.members[self.rank].port, listening.get(self.family, {})
            if rings.get(port) is self:
                del rings[port]
                self.family.release_port(port)


def _post(family: Family, members: Sequence[Member], sender: int, rank: int, *notice: Any) -> None:
    family.notify(members[rank], sender, *notice)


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
    for ring in tuple(_asking):
        with ring.family.lock:
            ring.advance_census()
    for ring in rings if is_round else [ring for ring in rings if ring.state[state.MAIL]]:
        try:
            moved |= ring.mailbox.progress(activity)
        except ring.family.MPI.Exception as error:
            # That ring's calls raise it. The caller may be waiting on a ring that is sound.
            _fail_in_mpi(ring.family, error, ring)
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
        # A signal handler or a finalizer may have come in on top of this very function.
        if family not in listening or family.is_listening:
            return
        try:
            family.is_listening = True
            rings, inbox = listening[family], family.notices()
            # Each goes only once it is heard, so that Ctrl-C loses none. A quick member can send
            # one before this rank has finished making the ring.
            for key, (port, notice) in tuple(inbox.items()):
                if (ring := rings.get(port)) is not None:
                    ring.hear(notice, activity)
                    del inbox[key]
                    ring.retire()
            if family.flush() and not rings and family.finished:
                del listening[family]
                family.mpi.Free()
        finally:
            family.is_listening = False
