"""Two calls of PyTorch that turn away a process group written in Python. Others' are unchanged."""

from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .group import ProcessGroup


def apply() -> None:
    if torch.__version__ < "2.16":
        _allow_monitored_barrier()
    if hasattr(DistributedDataParallel, "_register_builtin_comm_hook"):
        _allow_builtin_compression()


def _allow_monitored_barrier() -> None:
    """It is refused to any backend that is not called "gloo"."""
    theirs = dist.monitored_barrier

    @wraps(theirs)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, ProcessGroup):
            return theirs(group, timeout, wait_all_ranks)
        limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        return chosen.monitored_barrier(limit, wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def _allow_builtin_compression() -> None:
    """The hook in C++ wants a type of future that Python cannot make. Its twin does the same."""
    theirs = DistributedDataParallel._register_builtin_comm_hook

    @wraps(theirs)
    def register(self: Any, comm_hook_type: Any) -> None:
        compresses = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        if compresses and isinstance(self.process_group, ProcessGroup):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            self.register_comm_hook(self.process_group, fp16_compress_hook)
        else:
            theirs(self, comm_hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register
