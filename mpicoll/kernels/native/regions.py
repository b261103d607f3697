"""The memory of `comm.empty` arrays, in a table that compiled code searches by address.

The table is the process's, so an array is recognised on any ring and through any view.
A forked child gets its own copy of these arrays, as it does of any other.
"""

import os
import threading
import weakref

import numpy as np

from .mapping import Mapping

_lock = threading.RLock()
_live: dict[int, tuple[int, int, int]] = {}
_shared: weakref.WeakValueDictionary[int, Mapping] = weakref.WeakValueDictionary()
_snapshots: dict[int, dict[Mapping, Mapping]] = {}
"""For each thread that is forking, the mappings and their copies."""
_changes = 0
_table = np.zeros(1, np.int64)
"""The count, and then each `Region` in order of address."""
current = np.array([_table.ctypes.data], np.int64)


def register(mapping: Mapping) -> None:
    """List `mapping` for as long as it lives."""
    _live[mapping.name] = (mapping.address, mapping.address + mapping.nbytes, mapping.name)
    _shared[mapping.name] = mapping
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


def _before_fork() -> None:
    """Copied now, since the parent may write again before the child has run at all."""
    mappings = filter(None, map(_shared.get, _live.copy()))
    _snapshots[threading.get_ident()] = {each: each.snapshot() for each in mappings}


def _after_fork_in_parent() -> None:
    _snapshots.pop(threading.get_ident(), None)


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()  # Its holder may be a thread that the child does not have.
    snapshots = _snapshots.get(threading.get_ident(), {})
    for mapping in _shared.values():
        if mapping in snapshots:
            mapping.replace_by(snapshots[mapping])
        else:  # There was no memory for a copy. The parent's array must still be out of reach.
            mapping.forbid()
    _snapshots.clear()
    _shared.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
