"""Finding out whether all ranks are in an asynchronous call at this moment.

If so they run it as a blocking one, which is over sooner than a queue could pass it on. One shared
word has the call's number and a count. The count reaches the number of ranks, or a rank that is
tired of waiting closes the roll; never both, so all ranks get the same answer.
"""

from ....transport.state import CALLS
from ..records import Host
from .early import begin_short_wait, end_short_wait
from .language import compiled
from .machine import compare_and_swap, load, load_acquire, relax
from .waiting import as_frame, goes_on_spinning, new_frame

_COUNT_BITS = 16
_CLOSED = (1 << _COUNT_BITS) - 1


@compiled
def _answer(host: Host, empty: int) -> bool:
    """False if the roll is closed."""
    while True:
        word = load_acquire(host.roll)
        if word >= empty + host.size:
            return False
        if compare_and_swap(host.roll, word, max(word, empty) + 1):
            return True


@compiled
def all_are_present(host: Host) -> bool:
    empty, frame = (load(host.state, CALLS) + 1) << _COUNT_BITS, as_frame(new_frame())
    if not (host.spins and _answer(host, empty)):
        return False
    begin_short_wait(host, frame)
    word = load_acquire(host.roll)
    while word < empty + host.size:
        if goes_on_spinning(frame):
            relax()
        else:
            compare_and_swap(host.roll, word, empty + _CLOSED)
        word = load_acquire(host.roll)
    return end_short_wait(host, word == empty + host.size)
