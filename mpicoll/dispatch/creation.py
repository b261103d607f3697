"""Making rings: from an MPI communicator, or from some or all ranks of another ring."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._version import __version__
from ..collectives import as_integer, as_rank
from ..errors import (
    MismatchError,
    PeerError,
    UnavailableError,
    name_ranks,
)
from ..kernels import registry
from ..kernels.reference import Reference
from ..runtime.watchdog import Patience
from ..settings import Settings
from ..transport.family import Family, Member, abandoned
from ..transport.group import RingGroup
from ..transport.ring import Ring, doomed
from ..transport.waiting import Backoff
from .engine import Engine
from .messages import Messages
from .requests import Request, sign
from .ring_ids import claim_id, claim_new_id, next_id, release_id

_SUBGROUP_TAG = -2
_SHARED_SETTINGS = {
    "backend": "backend (or MPICOLL_BACKEND)",
    "fallback": "fallback",
    "device_order": "device_order (or MPICOLL_DEVICE_ORDER)",
    "chunk_bytes": "MPICOLL_CHUNK_BYTES",
    "radix": "MPICOLL_RADIX",
}
"""Those that all members must agree on, and what errors call them."""
_REQUESTS = {name: Request(name) for name in ("split", "dup")}
_SIGNATURES = {name: sign(request.essence()) for name, request in _REQUESTS.items()}


class _Offer(NamedTuple):
    """What a rank brings to a new ring. It holds the port and the id until `withdraw`."""

    port: int
    ring_id: int
    is_chosen: bool
    """Whether the program asked for this id."""
    is_claimed: bool
    settings: tuple[Any, ...]
    """The values of _SHARED_SETTINGS."""
    error: str | None

    def withdraw(self, family: Family) -> None:
        family.release_port(self.port)
        if self.is_claimed:
            release_id(self.ring_id)


def _offer(
    family: Family, ring_id: int | None, settings: Settings, refusal: Exception | None = None
) -> _Offer:
    port, shared = family.open_port(), tuple(getattr(settings, name) for name in _SHARED_SETTINGS)
    error = None if refusal is None else str(refusal)
    if ring_id is None:
        return _Offer(port, claim_new_id(), False, True, shared, error)
    return _Offer(port, ring_id, True, claim_id(ring_id), shared, error)


def from_mpi(MPI: Any, mpi_comm: Any, choose: Callable[[], Settings]) -> Engine:
    """A ring of all of `mpi_comm`'s ranks, or ring 0 if that is None."""
    refusal = None
    try:
        settings = choose()
        registry.check_name(settings.backend)
    except (TypeError, ValueError) as error:
        settings, refusal = Settings(), error
    # Not a subclass with collectives of its own.
    parent = MPI.Intracomm(MPI.COMM_WORLD if mpi_comm is None else mpi_comm)
    family = Family(MPI, _duplicate(MPI, parent, settings.timeout), settings.timeout)
    own = _offer(family, 0 if mpi_comm is None else None, settings, refusal)
    members = [Member(rank, own.port) for rank in range(parent.size)]

    def hear_offers(group: RingGroup) -> list[_Offer]:
        everyone = group.allgather_object((__version__, tuple(own)))
        versions = [version for version, _ in everyone]
        _require_equal("a new ring", "mpicoll version", versions, group.ranks, group.hosts)
        if refusal is not None:
            raise refusal
        offers = [_Offer(*offer) for _, offer in everyone]
        for rank, offer in enumerate(offers):
            if offer.error is not None:
                raise PeerError(f"init: {group.ring.name(rank)} has bad settings: {offer.error}")
        return offers

    return _start(Ring(family, members, own.ring_id, settings), own, hear_offers)


def split(
    engine: Engine, name: str, color: Any, key: Any, ring_id: Any, choose: Callable[[], Settings]
) -> Engine | None:
    """A ring of the ranks that give the same `color`, ordered by `key`."""
    parent = engine.ring
    try:
        color = None if color is None else as_integer("color", color)
        color = None if color == parent.family.MPI.UNDEFINED else color
        key, ring_id, settings = as_integer("key", key), _check_id(ring_id), choose()
        registry.check_name(settings.backend)
    except (TypeError, ValueError) as error:
        engine.reject(name, error)

    def gather() -> list[Any]:
        offer = None if color is None else _offer(parent.family, ring_id, settings)
        try:
            return engine.group.allgather_object((color, key, offer and tuple(offer)))
        except BaseException:
            if offer is not None and offer.is_claimed:  # Its port may be in use on other ranks.
                release_id(offer.ring_id)
            raise

    everyone = engine.meet(_REQUESTS[name], gather, _SIGNATURES[name])
    if color is None:
        return None
    ranks = [rank for rank, each in enumerate(everyone) if each[0] == color]
    ranks.sort(key=lambda rank: everyone[rank][1])
    return _join(name, parent, ranks, [_Offer(*everyone[rank][2]) for rank in ranks], settings)


def subgroup(parent: Ring, messages: Messages, ranks: Any, ring_id: Any) -> Engine | None:
    """A ring of `ranks`, in that order. Only they take part."""
    parent.check()
    ranks = [as_rank("member", rank, parent.size) for rank in ranks]
    if len(set(ranks)) != len(ranks):
        raise ValueError(f"subgroup: ranks {ranks} name a rank twice")
    if parent.rank not in ranks:
        return None
    refusal = None
    try:
        ring_id = _check_id(ring_id)
        settings = parent.settings.given(timeout=parent.timeout).refreshed()
    except (TypeError, ValueError) as error:
        ring_id, settings, refusal = None, parent.settings, error
    offer = _offer(parent.family, ring_id, settings, refusal)
    # The list itself would make each rank's memory grow with the square of the members.
    digest = sign(ranks)
    try:
        theirs = messages.swap_objects((digest, tuple(offer)), ranks, _SUBGROUP_TAG)
        odd = [rank for rank, each in zip(ranks, theirs, strict=True) if each[0] != digest]
        odd_lists = messages.swap_objects(ranks, odd, _SUBGROUP_TAG)
    except BaseException:
        if offer.is_claimed:
            release_id(offer.ring_id)
        raise
    lists = dict.fromkeys(ranks, ranks) | dict(zip(odd, odd_lists, strict=True))
    try:
        if refusal is not None:
            raise refusal
        _require_equal("subgroup", "ranks", list(lists.values()), ranks, parent.hosts)
    except (TypeError, ValueError, MismatchError):
        offer.withdraw(parent.family)
        raise
    return _join("subgroup", parent, ranks, [_Offer(*each[1]) for each in theirs], settings)


def _duplicate(MPI: Any, mpi_comm: Any, timeout: float | None) -> Any:
    who = f"init: rank {mpi_comm.rank} on {MPI.Get_processor_name()}"
    patience, backoff = Patience(who, "to call mpicoll.init", timeout), Backoff()
    duplicate, request = mpi_comm.Idup()
    try:
        while not request.Test():
            patience.check()
            backoff.idle("init")
    except BaseException as error:
        abandoned.append((duplicate, request))
        doomed.append(f"init ended with {type(error).__name__}")
        raise
    return duplicate


def _check_id(ring_id: Any) -> int | None:
    if ring_id is not None and as_integer("ring_id", ring_id) < 1:
        raise ValueError(f"ring_id must be positive (ring 0 is the world), got {ring_id}")
    return None if ring_id is None else int(ring_id)


def _join(
    name: str, parent: Ring, ranks: list[int], offers: list[_Offer], settings: Settings
) -> Engine:
    own = offers[ranks.index(parent.rank)]
    try:
        for rank, offer in zip(ranks, offers, strict=True):
            if offer.error:
                raise PeerError(f"{name}: on {parent.name(rank)}, {offer.error}")
        wanted = [each.ring_id if each.is_chosen else None for each in offers]
        _require_equal(name, "ring_id", wanted, ranks, parent.hosts)
    except (PeerError, MismatchError):
        own.withdraw(parent.family)
        raise
    members = [Member(parent.members[r].rank, o.port) for r, o in zip(ranks, offers, strict=True)]
    ring = Ring(parent.family, members, own.ring_id, settings)
    ring.probed = parent.probed
    return _start(ring, own, lambda _: offers)


def _start(ring: Ring, own: _Offer, hear_offers: Callable[[RingGroup], list[_Offer]]) -> Engine:
    """Have the members check each other's settings, settle the id, and start their backends."""
    claimed = own.is_claimed
    try:
        offers = hear_offers(group := RingGroup(ring, Reference))
        if any(offer.settings != own.settings for offer in offers):
            for i, what in enumerate(_SHARED_SETTINGS.values()):
                values = [offer.settings[i] for offer in offers]
                _require_equal("a new ring", what, values, group.ranks, ring.hosts)
        if taken := [rank for rank, offer in enumerate(offers) if not offer.is_claimed]:
            kind = PeerError if claimed else ValueError
            raise kind(f"ring_id {ring.ring_id} is already in use on {ring.name(*taken)}")
        # Ranks that have made the same rings so far propose the same id.
        proposals = [offer.ring_id for offer in offers]
        is_settled = len(set(proposals)) == 1
        while not is_settled:
            if claimed:
                release_id(ring.ring_id)
            ring.ring_id = max(proposals)
            claimed = claim_id(ring.ring_id)
            # A ring that another thread makes may have taken it. A random step keeps the two from
            # colliding for ever.
            step = secrets.randbelow(16) if ring.rank == 0 else 0
            claims = group.allgather_object((claimed, next_id() + step))
            is_settled, proposals = all(each[0] for each in claims), [each[1] for each in claims]
        engine = Engine(group)
        ring.probed = frozenset(engine.backends.started)
        return engine
    except BaseException as error:
        if claimed:
            release_id(ring.ring_id)
        if not isinstance(
            error, TypeError | ValueError | PeerError | MismatchError | UnavailableError
        ):
            ring.fail(error)
        ring.drop_forced_radix()
        ring.leave()
        raise


def _require_equal(
    name: str, what: str, values: list[Any], ranks: Sequence[int], hosts: Sequence[str]
) -> None:
    if any(value != values[0] for value in values):
        holders: dict[str, list[int]] = {}
        for rank, value in zip(ranks, values, strict=True):
            holders.setdefault(repr(value), []).append(rank)
        found = "; ".join(f"{name_ranks(who, hosts)}: {value}" for value, who in holders.items())
        raise MismatchError(f"{name}: the ranks differ in {what}, which must be the same. {found}")
