"""Making rings: from an MPI communicator, or from some or all ranks of another ring."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._version import __version__
from ..collectives import as_integer, as_rank
from ..errors import (
    CollectiveTimeoutError,
    MismatchError,
    PeerError,
    UnavailableError,
    name_ranks,
)
from ..kernels import registry
from ..kernels.reference import Reference
from ..rings.family import Family, Member, abandoned
from ..rings.group import RingGroup
from ..rings.ring import Ring, doomed, hear_notices, listening
from ..rings.waiting import Backoff
from ..settings import Settings
from .engine import Engine
from .messages import Messages
from .requests import Request

_SUBGROUP_TAG = -2

ids_in_use: set[int] = set()
_next_id = 1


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
    family = Family(MPI, _duplicate(parent, settings.timeout))
    port = family.open_port()
    members = [Member(rank, port) for rank in range(parent.size)]
    return _start(Ring(family, members, 0, settings), refusal, number=mpi_comm is not None)


def split(
    engine: Engine, name: str, color: Any, key: Any, ring_id: Any, choose: Callable[[], Settings]
) -> Engine | None:
    """A ring of the ranks that give the same `color`, ordered by `key`."""
    parent = engine.ring
    try:
        color = None if color is None else as_integer("color", color)
        key, ring_id, settings = as_integer("key", key), _check_id(ring_id), choose()
        registry.check_name(settings.backend)
    except (TypeError, ValueError) as error:
        engine.reject(name, error)

    def gather() -> list[Any]:
        offer = None if color is None else _offer(parent, ring_id)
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
    settings = parent.settings.given(timeout=parent.timeout).refreshed()
    mine = (ranks, tuple(_offer(parent, _check_id(ring_id))))
    sends = [messages.send_object(mine, rank, _SUBGROUP_TAG, own_tag=True) for rank in ranks]
    theirs = [messages.recv_object(rank, _SUBGROUP_TAG, own_tag=True).complete() for rank in ranks]
    for send in sends:
        send.complete()
    _require_equal("subgroup", "ranks", [each[0] for each in theirs], ranks, parent.hosts)
    return _join("subgroup", parent, ranks, [_Offer(*each[1]) for each in theirs], settings)


def _duplicate(mpi_comm: Any, timeout: float | None) -> Any:
    duplicate, request = mpi_comm.Idup()
    backoff = Backoff()
    try:
        while not request.Test():
            if timeout is not None and time.monotonic() - backoff.since > timeout:
                raise CollectiveTimeoutError(
                    f"init: rank {mpi_comm.rank} has waited {timeout:g} s for the other ranks of "
                    "the MPI communicator to call mpicoll.init; MPI does not say which is missing"
                )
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


def _offer(parent: Ring, ring_id: int | None) -> _Offer:
    error = f"ring_id {ring_id} is already in use" if ring_id in ids_in_use else None
    return _Offer(parent.family.open_port(), _next_id, ring_id, error)


def _join(
    name: str, parent: Ring, ranks: list[int], offers: list[_Offer], settings: Settings
) -> Engine:
    own = offers[ranks.index(parent.rank)]
    try:
        if own.error:
            raise ValueError(f"{name}: {own.error}")
        for rank, offer in zip(ranks, offers, strict=True):
            if offer.error:
                raise PeerError(f"{name}: on {parent.name(rank)}, {offer.error}")
        _require_equal(name, "ring_id", [each.wanted_id for each in offers], ranks, parent.hosts)
    except (ValueError, PeerError, MismatchError):
        parent.family.release_port(own.port)
        raise
    members = [Member(parent.members[r].rank, o.port) for r, o in zip(ranks, offers, strict=True)]
    ring_id = own.wanted_id or max(offer.lowest_id for offer in offers)
    return _start(Ring(parent.family, members, ring_id, settings))


def _start(ring: Ring, refusal: Exception | None = None, number: bool = False) -> Engine:
    """Have the members check each other's settings, and start their backends."""
    global _next_id
    for family in tuple(listening):
        hear_notices(family, "making a ring")
    group, settings = RingGroup(ring, Reference), ring.settings
    shared = {
        "mpicoll version": __version__,
        "backend (or MPICOLL_BACKEND)": settings.backend,
        "fallback": settings.fallback,
        "MPICOLL_CHUNK_BYTES": settings.chunk_bytes,
    }
    try:
        everyone = group.allgather_object(
            (list(shared.values()), refusal and str(refusal), _next_id)
        )
        if refusal is not None:
            raise refusal
        for rank, (_, reason, _) in enumerate(everyone):
            if reason is not None:
                raise PeerError(f"init: {ring.name(rank)} has bad settings: {reason}")
        for i, what in enumerate(shared):
            values = [each[0][i] for each in everyone]
            _require_equal("a new ring", what, values, range(ring.size), ring.hosts)
        if number:
            ring.ring_id = max(each[2] for each in everyone)
        engine = Engine(group)
    except BaseException as error:
        if not isinstance(
            error, TypeError | ValueError | PeerError | MismatchError | UnavailableError
        ):
            ring.fail(error)
        ring.leave()
        raise
    ids_in_use.add(ring.ring_id)
    _next_id = max(_next_id, ring.ring_id + 1)
    return engine


def _require_equal(
    name: str, what: str, values: list[Any], ranks: Sequence[int], hosts: Sequence[str]
) -> None:
    if any(value != values[0] for value in values):
        holders: dict[str, list[int]] = {}
        for rank, value in zip(ranks, values, strict=True):
            holders.setdefault(repr(value), []).append(rank)
        found = "; ".join(f"{name_ranks(who, hosts)}: {value}" for value, who in holders.items())
        raise MismatchError(f"{name}: the ranks differ in {what}, which must be the same. {found}")
