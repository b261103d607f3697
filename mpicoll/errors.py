"""The exceptions that mpicoll raises, and the wording that their messages share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from types import MappingProxyType


class MpicollError(RuntimeError):
    """Base of mpicoll's errors. Raised itself for misuse, such as a call on a closed ring."""


class MismatchError(MpicollError):
    """Ranks made calls that do not fit together. `out` is untouched and the ring still works."""


class PeerError(MpicollError):
    """Another rank left, died, gave up on the ring or passed bad arguments."""

    rejections: Mapping[int, str] = MappingProxyType({})
    """If the cause is bad arguments, so that the ring still works: each such rank's error."""


class CollectiveTimeoutError(MpicollError, TimeoutError):
    """A call made no progress for the ring's timeout, which breaks the ring.

    Also raised, with nothing broken, when the timeout given to `wait` or `wait_any` runs out.
    """


class UnavailableError(MpicollError):
    """A backend, a device or MPI itself cannot be used here."""


def name_ranks(ranks: Iterable[int], hosts: Sequence[str]) -> str:
    """Say ranks with their hosts, as in 'ranks 0-2 on a, rank 5 on b'."""
    by_host: dict[str, list[int]] = {}
    for rank in sorted(ranks):
        by_host.setdefault(hosts[rank], []).append(rank)
    return ", ".join(
        f"{'rank' if len(members) == 1 else 'ranks'} {_spans(members)} on {host}"
        for host, members in by_host.items()
    )


def _spans(ranks: list[int]) -> str:
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
