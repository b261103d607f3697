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
from ..transport.ring import Ring, doomed, serve
from ..transport.waiting import Backoff
from .engine import Engine
from .messages import Messages
from .requests import Request, sign
from .ring_ids import claim_id, next_id, release_id

_SUBGROUP_TAG = -2
_UNNUMBERED = -1


class _Offer(NamedTuple):
    """What a rank brings to a new ring."""

    port: int
    lowest_id: int
    wanted_id: int | None
    error: str | None = None


def from_mpi(MPI: Any, mpi_comm: Any, choose: Callable[[], Settings]) -> Engine:
    """A ring of all of `mpi_comm`'s ranks, or ring 0 if that is None."""
    refusal = None
    try:
        settings = choose()
        registry.check_name(settings.backend)
    except (TypeError, ValueError) as error:
        settings, refusal = Settings(), error
    parent = MPI.COMM_WORLD if mpi_comm is None else mpi_comm
    family = Family(MPI, _duplicate(MPI, parent, settings.timeout), settings.timeout)
    port = family.open_port()
    members = [Member(rank, port) for rank in range(parent.size)]
    ring = Ring(family, members, 0 if mpi_comm is None else _UNNUMBERED, settings)
    return _start(ring, refusal, chosen=mpi_comm is None)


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
        offer = None if color is None else _Offer(parent.family.open_port(), next_id(), ring_id)
        return engine.group.allgather_object((color, key, offer and tuple(offer)))

    everyone = engine.meet(Request(name), gather)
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
    offer = _Offer(parent.family.open_port(), next_id(), ring_id, str(refusal) if refusal else None)
    # The list itself would make each rank's memory grow with the square of the members.
    digest = sign(ranks)
    theirs = _swap(messages, ranks, (digest, tuple(offer)))
    odd = [rank for rank, each in zip(ranks, theirs, strict=True) if each[0] != digest]
    lists = dict.fromkeys(ranks, ranks) | dict(zip(odd, _swap(messages, odd, ranks), strict=True))
    try:
        if refusal is not None:
            raise refusal
        _require_equal("subgroup", "ranks", list(lists.values()), ranks, parent.hosts)
    except (TypeError, ValueError, MismatchError):
        parent.family.release_port(offer.port)
        raise
    return _join("subgroup", parent, ranks, [_Offer(*each[1]) for each in theirs], settings)


def _swap(messages: Messages, ranks: list[int], mine: Any) -> list[Any]:
    """Give `mine` to each of `ranks`, and get theirs."""
    sends = [messages.send_object(mine, rank, _SUBGROUP_TAG, own_tag=True) for rank in ranks]
    theirs = [messages.recv_object(rank, _SUBGROUP_TAG, own_tag=True).complete() for rank in ranks]
    for send in sends:
        send.complete()
    return theirs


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
        _require_equal(name, "ring_id", [each.wanted_id for each in offers], ranks, parent.hosts)
    except (PeerError, MismatchError):
        parent.family.release_port(own.port)
        raise
    members = [Member(parent.members[r].rank, o.port) for r, o in zip(ranks, offers, strict=True)]
    ring_id = own.wanted_id or max(offer.lowest_id for offer in offers)
    return _start(Ring(parent.family, members, ring_id, settings), chosen=own.wanted_id is not None)


def _start(ring: Ring, refusal: Exception | None = None, *, chosen: bool) -> Engine:
    """Have the members check each other's settings, settle the id, and start their backends.

    Unless the id was `chosen`, a ring that another thread makes at the same time may take it.
    """
    claimed = ring.ring_id != _UNNUMBERED and claim_id(ring.ring_id)
    try:
        serve("making a ring")  # Frees what closed rings have left behind.
        claims = _compare_settings(ring, refusal, (claimed, next_id()))
        group = RingGroup(ring, Reference)
        while taken := [rank for rank, claim in enumerate(claims) if not claim[0]]:
            if chosen:
                kind = PeerError if claimed else ValueError
                raise kind(f"ring_id {ring.ring_id} is already in use on {ring.name(*taken)}")
            if claimed:
                release_id(ring.ring_id)
            ring.ring_id = max(claim[1] for claim in claims)
            claimed = claim_id(ring.ring_id)
            # Should this fail too, a random step keeps the two rings from colliding for ever.
            step = secrets.randbelow(16) if ring.rank == 0 else 0
            claims = group.allgather_object((claimed, next_id() + step))
        return Engine(group)
    except BaseException as error:
        if claimed:
            release_id(ring.ring_id)
        if not isinstance(
            error, TypeError | ValueError | PeerError | MismatchError | UnavailableError
        ):
            ring.fail(error)
        ring.leave()
        raise


def _compare_settings(ring: Ring, refusal: Exception | None, rider: Any) -> list[Any]:
    """Raise on all ranks unless their settings fit. Returns each rank's `rider`."""
    # The comparison itself must not depend on a setting in which the ranks may differ.
    group = RingGroup(ring, lambda group: Reference(group, Settings()))
    settings = ring.settings
    shared = {
        "mpicoll version": __version__,
        "backend (or MPICOLL_BACKEND)": settings.backend,
        "fallback": settings.fallback,
        "MPICOLL_CHUNK_BYTES": settings.chunk_bytes,
    }
    everyone = group.allgather_object((list(shared.values()), refusal and str(refusal), rider))
    if refusal is not None:
        raise refusal
    for rank, (_, reason, _) in enumerate(everyone):
        if reason is not None:
            raise PeerError(f"init: {ring.name(rank)} has bad settings: {reason}")
    for i, what in enumerate(shared):
        values = [each[0][i] for each in everyone]
        _require_equal("a new ring", what, values, range(ring.size), ring.hosts)
    return [each[2] for each in everyone]


def _require_equal(
    name: str, what: str, values: list[Any], ranks: Sequence[int], hosts: Sequence[str]
) -> None:
    if any(value != values[0] for value in values):
        holders: dict[str, list[int]] = {}
        for rank, value in zip(ranks, values, strict=True):
            holders.setdefault(repr(value), []).append(rank)
        found = "; ".join(f"{name_ranks(who, hosts)}: {value}" for value, who in holders.items())
        raise MismatchError(f"{name}: the ranks differ in {what}, which must be the same. {found}")
