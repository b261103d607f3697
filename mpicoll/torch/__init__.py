"""PyTorch on mpicoll: a torch.distributed backend, and collectives that autograd can follow.

Importing this registers the backend, and starts no MPI:

    import mpicoll.torch
    torch.distributed.init_process_group("mpicoll", init_method="mpicoll://")
"""

from .backend import register
from .group import ProcessGroup

__all__ = ["ProcessGroup", "register"]

register()
