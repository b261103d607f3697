"""Telling whether the program's code runs on top of mpicoll's, which may hold any lock.

Finalizers and signal handlers run between any two instructions. Nothing marks them but the stack.
"""

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_PACKAGE = Path(__file__).parents[1]
_METHODS = f"{_PACKAGE / 'communicator'}{os.sep}"
_CORE = (_METHODS, *(str(_PACKAGE / part) for part in ("transport", "dispatch", "kernels")))
_CORE += (str(_PACKAGE / "lifecycle.py"), str(_PACKAGE / "world.py"))


def stack() -> Iterator[FrameType]:
    """This thread's frames, from the innermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def interrupted_frames() -> list[FrameType]:
    """mpicoll's frames below the code that made the current call, from the innermost."""
    found, is_below = [], False
    for frame in stack():
        if not frame.f_code.co_filename.startswith(_CORE):
            is_below = True
        elif is_below:
            found.append(frame)
    return found


def call_on(communicator: object, frames: list[FrameType]) -> FrameType | None:
    """The outermost of `frames` that is a method of `communicator`."""
    methods = (frame for frame in reversed(frames) if frame.f_code.co_filename.startswith(_METHODS))
    return next((frame for frame in methods if frame.f_locals.get("self") is communicator), None)


def is_running(frame: FrameType) -> bool:
    """Whether its function, in whichever thread, has yet to return."""
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
