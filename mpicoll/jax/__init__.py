"""Collectives of arrays and pytrees that JAX can compile, batch and differentiate.

Shapes are fixed when a function is traced. So every rank passes an `x`, a rank without a result
gets zeros, and an uneven call is told `recv_counts`. Importing this starts no MPI.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .. import dtypes
from ..collectives import ALLREDUCE, Collective
from ..gradients.collective import CollectiveCall
from ..gradients.interface import DifferentiableCollectives, as_communicator
from .primitive import collective_p
from .running import twin_of

__all__ = [
    "allgather",
    "allgatherv",
    "allreduce",
    "alltoall",
    "alltoallv",
    "broadcast",
    "exscan",
    "gather",
    "gatherv",
    "reduce",
    "reduce_scatter",
    "reduce_scatterv",
    "scan",
    "scatter",
    "scatterv",
]


def _call(collective: Collective, x: Any, ring: Any, **options: Any) -> Any:
    comm = as_communicator(ring)
    try:
        if x is None:
            raise TypeError("x is None, but JAX needs its shape on every rank; pass zeros")
        call = replace(CollectiveCall.checked(collective, comm, **options), is_static=True)
        if collective.uneven and collective.joins and call.received is None:
            raise TypeError("recv_counts is needed, as JAX fixes the result's shape in advance")
        leaves, structure = jax.tree.flatten(x)
        calls = [_fitted(call, leaf) for leaf in leaves]
    except (TypeError, ValueError, OverflowError) as error:
        jax.effects_barrier()
        twin_of(comm).reject(collective.name, error)
    if collective is ALLREDUCE and calls:
        results = collective_p.bind(*(array for _, array in calls), call=call, order=0)
    else:
        results = [collective_p.bind(array, call=each, order=0)[0] for each, array in calls]
    return jax.tree.unflatten(structure, results)


def _fitted(call: CollectiveCall, leaf: Any) -> tuple[CollectiveCall, Any]:
    """A leaf as an array, and the call with its counts. Refuses what would fail once compiled."""
    array, collective = jnp.asarray(leaf), call.collective
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError("x holds a random key; pass jax.random.key_data(key)")
    if array.dtype != bool and jax.dtypes.itemsize_bits(array.dtype) < 8:
        raise TypeError(f"XLA packs several {array.dtype} into a byte; convert x to a wider dtype")
    if isinstance(call.options.get("op"), str):
        dtypes.check_reduction(call.options["op"], array.dtype)
    call.result_shapes([array.shape])
    if collective.uneven and collective.splits:
        call = replace(call, sent=call.blocks(array.shape))
    return call, jnp.atleast_1d(array) if collective.joins else array


_calls = DifferentiableCollectives[Any](_call)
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
