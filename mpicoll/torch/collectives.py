"""Collectives that autograd can follow. `comm` may also be an mpicoll process group."""

from typing import Any

import torch

from ..collectives import Collective
from ..gradients.interface import DifferentiableCollectives, as_communicator
from .graph import TAPE
from .group import ProcessGroup


def _call(collective: Collective, x: Any, ring: Any, **options: Any) -> Any:
    comm = ring.comm if isinstance(ring, ProcessGroup) else as_communicator(ring)
    return TAPE.call(collective, x, comm, **options)


_calls = DifferentiableCollectives[torch.Tensor](_call)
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
