"""PaddlePaddle on mpicoll: differentiable collectives and operators, and data parallelism.

All work eagerly and under `paddle.jit.to_static`. Importing this starts no MPI.
"""

from typing import Any

import paddle

from ..collectives import Collective
from ..gradients.interface import DifferentiableCollectives, as_communicator
from . import ops
from .eager import untraced
from .parallel import DataParallel
from .static import current_tape

__all__ = [
    "DataParallel",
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
    "scan",
    "scatter",
    "scatterv",
]


def _call(collective: Collective, x: Any, ring: Any, **options: Any) -> Any:
    return current_tape().call(collective, x, as_communicator(ring), **options)


_calls = DifferentiableCollectives[paddle.Tensor](_call)
allgather = untraced(_calls.allgather)
allgatherv = untraced(_calls.allgatherv)
allreduce = untraced(_calls.allreduce)
alltoall = untraced(_calls.alltoall)
alltoallv = untraced(_calls.alltoallv)
broadcast = untraced(_calls.broadcast)
exscan = untraced(_calls.exscan)
gather = untraced(_calls.gather)
gatherv = untraced(_calls.gatherv)
reduce = untraced(_calls.reduce)
reduce_scatter = untraced(_calls.reduce_scatter)
reduce_scatterv = untraced(_calls.reduce_scatterv)
scan = untraced(_calls.scan)
scatter = untraced(_calls.scatter)
scatterv = untraced(_calls.scatterv)
