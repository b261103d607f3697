"""The process group's calls as events of PyTorch's profiler."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch.autograd import profiler

_UNKNOWN = SimpleNamespace(_is_profiler_enabled=False)
state: Any = profiler if hasattr(profiler, "_is_profiler_enabled") else _UNKNOWN
"""Has `_is_profiler_enabled`. An event costs more than a small call even when nothing records."""


def recorded(name: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Make `call` as an event. One that another thread ended could crash a profiler that stops."""
    with profiler.record_function(f"mpicoll:{name}"):
        return call(*arguments, **options)
