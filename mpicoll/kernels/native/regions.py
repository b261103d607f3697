"""The memory of `comm.empty` arrays, in a table that compiled code searches by address.

The table is the process's, so an array is recognised on any ring and through any view.
"""

import threading
import weakref

import numpy as np

from .mapping import Mapping

_lock = threading.RLock()
_live: dict[int, tuple[int, int, int]] = {}
_changes = 0
_table = np.zeros(1, np.int64)
"""The count, and then each `Region` in order of address."""
current = np.array([_table.ctypes.data], np.int64)


def register(mapping: Mapping) -> None:
    """List `mapping` for as long as it lives."""
    _live[mapping.name] = (mapping.address, mapping.address + mapping.nbytes, mapping.name)
    # Finalizers run newest first, so the entry goes before its addresses can be reused.
    weakref.finalize(mapping, _drop, mapping.name).atexit = False
    _publish()


def _drop(name: int) -> None:
    del _live[name]
    _publish()


def _publish() -> None:
    global _changes, _table
    with _lock:
        _changes += 1
        published = None
        # The garbage collector can drop a mapping, and so come back in here, at any point.
        while published != _changes:
            published = _changes
            regions = sorted(_live.copy().values())
            table = np.array([len(regions), *(word for each in regions for word in each)], np.int64)
            current[0], _table = table.ctypes.data, table
