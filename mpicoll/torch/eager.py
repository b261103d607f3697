"""Keeping torch.compile from tracing mpicoll's own code, whose NumPy calls it would rewrite."""

import inspect
import sys
from typing import Any

import torch


def keep(*owners: Any) -> None:
    """Have each function, and the methods of each class, run as written. A call ends a graph."""
    for owner in owners:
        home: Any = owner
        if inspect.isclass(owner):
            members = inspect.getmembers_static(owner)
        else:
            home, members = sys.modules[owner.__module__], [(owner.__name__, owner)]
        for name, function in members:
            if inspect.isfunction(function) and not _mark(function):
                setattr(home, name, torch.compiler.disable(function))


def _mark(function: Any) -> bool:
    """Whether the private way worked. The public one takes seconds to import, and slows calls."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        with_callees = frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2)
        frames.set_code_exec_strategy(function.__code__, with_callees)
    except (AttributeError, TypeError):
        return False
    function._torchdynamo_disable = True
    return True
