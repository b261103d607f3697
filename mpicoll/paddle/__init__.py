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


@untraced
def _call(collective: Collective, x: Any, ring: Any, **options: Any) -> Any:
    return current_tape().call(collective, x, as_communicator(ring), **options)


_calls = DifferentiableCollectives[paddle.Tensor](_call)
allgather = _calls.allgather
allgatherv = _calls.allgatherv
allreduce = _calls.allreduce
alltoall = _calls.alltoall
alltoallv = _calls.alltoallv
broadcast = _calls.broadcast
exscan = _calls.exscan
gather = _calls.gather
gatherv = _calls.gatherv
reduce = _calls.reduce
reduce_scatter = _calls.reduce_scatter
reduce_scatterv = _calls.reduce_scatterv
scan = _calls.scan
scatter = _calls.scatter
scatterv = _calls.scatterv
