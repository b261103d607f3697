"""The ids of this process's open rings."""

import threading

_lock = threading.Lock()
_in_use: set[int] = set()
_next_id = 1


def next_id() -> int:
    """An id above all that this process has used."""
    return _next_id


def claim_id(ring_id: int) -> bool:
    """Take `ring_id`, unless another ring has it."""
    global _next_id
    with _lock:
        free = ring_id not in _in_use
        _in_use.add(ring_id)
        _next_id = max(_next_id, ring_id + 1)
    return free


def release_id(ring_id: int) -> None:
    _in_use.discard(ring_id)
