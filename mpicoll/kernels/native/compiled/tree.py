"""Meeting through a tree, in which a rank polls only its children and its parent.

A rank reports for its whole subtree, and hands down the root's verdict. Neither note needs a twin
for alternate steps: a rank writes its next one only after hearing from those that read the last.
A note is a flag, which holds the step and whether all agreed, then the signature, then any data.
"""

from ..records import AGREED, DISAGREED, RAISED, Frame, Host
from .doorbell import wake, wake_all
from .language import compiled
from .machine import load, store, store_release
from .waiting import await_count

_SIGNATURE = 1


@compiled
def report_of(host: Host, rank: int) -> int:
    return host.reports + rank * host.rank_bytes


@compiled
def verdict_of(host: Host, rank: int) -> int:
    return host.verdicts + rank * host.rank_bytes


@compiled
def _hear(host: Host, frame: Frame, note: int) -> int:
    if not await_count(host, frame, note, 2 * host.step):
        return RAISED
    return load(note, 0) & 1


@compiled
def hear_children(host: Host, frame: Frame, signature: int) -> int:
    """Whether this rank's whole subtree has brought `signature`, or RAISED."""
    outcome = AGREED
    for index in range(host.child_count):
        report = report_of(host, load(host.children, index))
        theirs = _hear(host, frame, report)
        if theirs == RAISED:
            return RAISED
        if theirs != AGREED or load(report, _SIGNATURE) != signature:
            outcome = DISAGREED
    return outcome


@compiled
def ask_parent(host: Host, frame: Frame, signature: int, outcome: int) -> int:
    """Report the subtree's `outcome`, and return the verdict."""
    if host.rank == 0 or outcome == RAISED:
        return outcome
    report = report_of(host, host.rank)
    store(report, _SIGNATURE, signature)
    store_release(report, 2 * host.step + outcome)
    wake(host, host.parent)
    return _hear(host, frame, verdict_of(host, host.parent))


@compiled
def hand_down(host: Host, outcome: int) -> int:
    """End the step with the verdict `outcome`."""
    if outcome != RAISED:
        if host.child_count:
            store_release(verdict_of(host, host.rank), 2 * host.step + outcome)
            wake_all(host)
        host.step += 1
    return outcome
