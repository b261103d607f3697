"""The process group's calls as events of PyTorch's profiler."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import profiler

_UNKNOWN = SimpleNamespace(_is_profiler_enabled=False)
state: Any = profiler if hasattr(profiler, "_is_profiler_enabled") else _UNKNOWN
"""Has `_is_profiler_enabled`. An event costs more than a small call even when nothing records."""


def recorded(name: str, call: Callable[[], Any]) -> Any:
    """Make `call` as an event. If it returns a Work, the event lasts until that is done."""
    with profiler.record_function(f"mpicoll:{name}") as event:
        work = call()
        if work is not None and hasattr(event, "_call_end_callbacks_on_future"):
            event._call_end_callbacks_on_future(ended := torch.futures.Future[None]())
            work.add_done_callback(lambda _: ended.set_result(None))
    return work
