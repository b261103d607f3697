"""PyTorch on mpicoll: a torch.distributed backend, and collectives that autograd can follow.

Importing this registers the backend, and starts no MPI:

    import mpicoll.torch
    torch.distributed.init_process_group("mpicoll", init_method="mpicoll://")
"""

from .. import ops as _plain_ops
from ..communicator import Communicator
from ..dispatch import work as works
from . import collectives, eager, ops, store, work
from .backend import register
from .collectives import (
    allgather,
    allgatherv,
    allreduce,
    alltoall,
    alltoallv,
    broadcast,
    exscan,
    gather,
    gatherv,
    reduce,
    reduce_scatter,
    reduce_scatterv,
    scan,
    scatter,
    scatterv,
)
from .group import ProcessGroup

__all__ = [
    "ProcessGroup",
    "allgather",
    "allgatherv",
    "allreduce",
    "alltoall",
    "alltoallv",
    "broadcast",
    "exscan",
    "gather",
    "gatherv",
    "ops",
    "reduce",
    "reduce_scatter",
    "reduce_scatterv",
    "register",
    "scan",
    "scatter",
    "scatterv",
]

register()
eager.keep(ProcessGroup, work.DistWork, store.Store, Communicator, works.Work)
eager.keep(collectives._call, ops._call, *(op.function for op in _plain_ops.OPERATORS.values()))
