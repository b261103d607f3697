"""PaddlePaddle's collective operators, on any backend. See docs/operators.md."""

from .blocks import alltoall, c_allgather, c_broadcast, c_reducescatter, c_scatter
from .control import (
    barrier,
    c_comm_init,
    c_sync_calc_stream,
    c_sync_comm_stream,
    c_wait_comm,
    c_wait_compute,
)
from .declarations import OPERATORS, gradient_of, infer_shape
from .embedding import c_embedding, c_embedding_grad
from .experts import global_gather, global_scatter
from .messages import recv_v2, send_v2
from .partial import partial_allgather, partial_recv, partial_send
from .reductions import (
    c_allreduce,
    c_allreduce_avg,
    c_allreduce_max,
    c_allreduce_min,
    c_allreduce_prod,
    c_allreduce_sum,
    c_reduce_avg,
    c_reduce_max,
    c_reduce_min,
    c_reduce_prod,
    c_reduce_sum,
)
from .softmax import c_softmax_with_cross_entropy, c_softmax_with_cross_entropy_grad
from .tensor_parallel import c_concat, c_identity, c_split, mp_allreduce_sum

__all__ = [
    "OPERATORS",
    "alltoall",
    "barrier",
    "c_allgather",
    "c_allreduce",
    "c_allreduce_avg",
    "c_allreduce_max",
    "c_allreduce_min",
    "c_allreduce_prod",
    "c_allreduce_sum",
    "c_broadcast",
    "c_comm_init",
    "c_concat",
    "c_embedding",
    "c_embedding_grad",
    "c_identity",
    "c_reduce_avg",
    "c_reduce_max",
    "c_reduce_min",
    "c_reduce_prod",
    "c_reduce_sum",
    "c_reducescatter",
    "c_scatter",
    "c_softmax_with_cross_entropy",
    "c_softmax_with_cross_entropy_grad",
    "c_split",
    "c_sync_calc_stream",
    "c_sync_comm_stream",
    "c_wait_comm",
    "c_wait_compute",
    "global_gather",
    "global_scatter",
    "gradient_of",
    "infer_shape",
    "mp_allreduce_sum",
    "partial_allgather",
    "partial_recv",
    "partial_send",
    "recv_v2",
    "send_v2",
]
