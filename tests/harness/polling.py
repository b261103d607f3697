"""Waiting for a condition without calling mpicoll."""

import time


def eventually(condition, seconds=60):
    """Whether `condition()` comes true, for what another thread or rank does in its own time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True
