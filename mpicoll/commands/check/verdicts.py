"""Turning what `mpicoll check` found into sentences that name the hosts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median_high

from ...errors import name_ranks
from .speeds import LINK, WORLD, Speed
from .values import Outcome

NOTABLE_SLOWDOWN = 3.0


def wrong_values(
    outcomes: Sequence[Outcome], speeds: Sequence[Speed], hosts: Sequence[str]
) -> Iterator[str]:
    """A sentence for each backend and set of ranks that got wrong values."""
    ops: dict[tuple[str, str], list[str]] = {}
    for each in outcomes:
        if each.wrong_ranks:
            ops.setdefault((each.backend, name_ranks(each.wrong_ranks, hosts)), []).append(each.op)
    for (backend, ranks), names in ops.items():
        yield f"backend {backend} gave wrong values to {ranks}, in {', '.join(names)}"
    yield from (f"{speed} gave {speed.wrong} wrong values" for speed in speeds if speed.wrong)


def below(speeds: Sequence[Speed], least: float) -> Iterator[str]:
    """A sentence for each host, and for the whole job, that does not reach `least` GB/s."""
    links = [speed for speed in speeds if speed.kind == LINK]
    for speed in speeds:
        if speed.kind != LINK and speed.bandwidth < least:
            text = f"{speed} reached {speed.bandwidth:.3g} GB/s, below --min-busbw {least:g}"
            if speed.kind == WORLD:
                slowest = min(links, key=lambda link: link.bandwidth)
                text += f"; the slowest link joins {' and '.join(slowest.hosts)}"
            yield text


def laggards(speeds: Sequence[Speed], slowdown: float) -> Iterator[str]:
    """A sentence for each host or link that the rest of its kind outrun `slowdown` times."""
    alike: dict[tuple[str, int], list[float]] = {}
    for speed in speeds:
        alike.setdefault((speed.kind, speed.ranks), []).append(speed.bandwidth)
    # The upper median, so that the faster of two hosts sets the standard.
    usual = {kind: median_high(found) for kind, found in alike.items()}
    links = [speed for speed in speeds if speed.kind == LINK]
    if links:
        # One host has a part in up to two thirds of the links, so take each host's best.
        best: dict[str, float] = {}
        for link in links:
            best |= {host: max(best.get(host, 0), link.bandwidth) for host in link.hosts}
        usual[LINK, 2] = median_high(best.values())
    slow = [s for s in speeds if s.bandwidth * slowdown < usual[s.kind, s.ranks]]
    slow_ends = Counter(host for speed in slow if speed.kind == LINK for host in speed.hosts)
    ends = Counter(host for link in links for host in link.hosts)
    cut_off = [host for host, count in slow_ends.items() if count == ends[host]]
    for host in cut_off:
        figures = f"{best[host]:.3g} GB/s at best, against {usual[LINK, 2]:.3g} for the rest"
        yield f"every link of {host} is slow: {figures}"
    for speed in slow:
        if speed.kind != LINK or not set(cut_off) & set(speed.hosts):
            rest = usual[speed.kind, speed.ranks]
            yield f"{speed} is slow: {speed.bandwidth:.3g} GB/s, against {rest:.3g} for the rest"
