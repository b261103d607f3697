"""The first step of a large call: ranks say where their arrays lie, and so agree on a method."""

import ctypes

from ..records import HEADER, LANE, WORD, Frame, Host
from ..schedules import Announcement, Plan, Region
from .language import compiled, view_as
from .machine import load
from .steps import PART_BYTES, as_part, inbox, outbox

_OVERWRITTEN = 1 << 8
_ABSENT = -1
_REGION_BYTES = ctypes.sizeof(Region)

as_announcement = view_as(Announcement)
_as_region = view_as(Region)


@compiled
def _find_region(host: Host, address: int) -> int:
    """The `Region` that holds `address`, or 0. The table changes only under the GIL."""
    table = load(host.regions, 0)
    low, high = 0, load(table, 0)
    while low < high:
        middle = (low + high) >> 1
        found = table + WORD + middle * _REGION_BYTES
        if address < _as_region(found).start:
            high = middle
        elif address >= _as_region(found).stop:
            low = middle + 1
        else:
            return found
    return 0


@compiled
def announce(host: Host, frame: Frame, plan: Plan, method: int) -> None:
    x_region = _ABSENT if frame.x == 0 else 0
    out_region = _ABSENT if frame.out == 0 else 0
    found = _find_region(host, frame.x)
    if found != 0:
        x_region, frame.x_base = _as_region(found).name, _as_region(found).start
    found = _find_region(host, frame.out)
    if found != 0:
        out_region, frame.out_base = _as_region(found).name, _as_region(found).start
    overwritten = _OVERWRITTEN if plan.overwrites != 0 and frame.x == frame.out else 0
    if plan.x_pieces:  # Others cannot read such parts where they lie either.
        overwritten = _OVERWRITTEN
    via = host.announced_via = LANE if plan.splits and host.size > 2 else HEADER
    for peer in range(host.size):
        place = host.own_announcement if peer == host.rank else outbox(host, via, peer)
        told = as_announcement(place)
        told.address = frame.x + as_part(plan.parts + peer * PART_BYTES).send_start
        told.x_region, told.x_offset = x_region, told.address - frame.x_base
        told.out_region, told.out_offset = out_region, frame.out - frame.out_base
        told.vote = method | overwritten
    # A rank that lacks one array can still reach the others' through the mapping of the other.
    if frame.x == 0:
        frame.x_base = frame.out_base
    if frame.out == 0:
        frame.out_base = frame.x_base


@compiled
def heard(host: Host, peer: int) -> int:
    """The address of `peer`'s announcement."""
    return host.own_announcement if peer == host.rank else inbox(host, host.announced_via, peer)


@compiled
def chosen_method(host: Host) -> int:
    return as_announcement(heard(host, 0)).vote & (_OVERWRITTEN - 1)


@compiled
def any_overwritten(host: Host) -> bool:
    """Whether some rank's result replaces input that others need."""
    votes = 0
    for peer in range(host.size):
        votes |= as_announcement(heard(host, peer)).vote
    return votes & _OVERWRITTEN != 0


@compiled
def all_mapped(host: Host, plan: Plan, results: bool) -> bool:
    """Whether all inputs, or all results, lie in one mapping that every rank holds."""
    roots = as_announcement(heard(host, plan.root))
    wanted = roots.out_region if results else roots.x_region
    for peer in range(host.size):
        told = as_announcement(heard(host, peer))
        region = told.out_region if results else told.x_region
        if region == _ABSENT:
            region = told.x_region if results else told.out_region
        if region != wanted:
            return False
    return wanted > 0
