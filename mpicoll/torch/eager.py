"""Keeping torch.compile from tracing mpicoll's own code, whose NumPy calls it would rewrite."""

import inspect
from typing import Any

from torch._C._dynamo import eval_frame

# torch.compiler.disable would import the compiler, which takes seconds, and wrap each call.
_SKIP_WITH_CALLEES = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)


def keep(*owners: Any) -> None:
    """Have each function, and the methods of each class, run as written. A call ends a graph."""
    for owner in owners:
        members = inspect.getmembers_static(owner) if inspect.isclass(owner) else [("", owner)]
        for _, function in members:
            if inspect.isfunction(function):
                eval_frame.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
                function._torchdynamo_disable = True  # type: ignore[attr-defined]
