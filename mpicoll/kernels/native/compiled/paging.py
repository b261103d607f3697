"""Giving a result its pages at once, which takes a third less than a fault on each."""

from ..records import Frame
from .language import compiled, external
from .machine import load
from .waiting import new_frame, release_gil

LEAST_PAGED_BYTES = 512 << 10
"""From here on, asking whether there are pages costs about 1% of the copy."""
_MOST_BYTES = 32 << 20
"""No signal is handled meanwhile. NumPy asks for huge pages for longer arrays anyway."""
_POPULATE_WRITE = 23

_page_size = external("getpagesize", 0)
_residence = external("mincore", 3)
_advise = external("madvise", 3)


@compiled
def _is_missing(page: int) -> bool:
    answer = new_frame()
    return _residence(page, 1, answer) & 1 == 0 and load(answer, 0) & 1 == 0


@compiled
def provide_pages(frame: Frame, address: int, nbytes: int) -> None:
    """For memory that is about to be written. If that has work to do, it releases the GIL."""
    page = _page_size() & 0xFFFFFFFF
    first, end = address & -page, (address + min(nbytes, _MOST_BYTES)) & -page
    # The allocator has written to the pages at the two ends, and a heap grows at its top.
    last = end - page
    if not _is_missing(last):
        return
    while last - first > page:
        middle = (first + last) >> 1 & -page
        if _is_missing(middle):
            last = middle
        else:
            first = middle
    release_gil(frame)
    _advise(last, end - last, _POPULATE_WRITE)  # Linux before 5.14 refuses, and no harm is done.
