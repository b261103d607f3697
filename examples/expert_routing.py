"""A mixture-of-experts layer, forwards and backwards, with two experts on each rank.

    mpiexec -n 3 python examples/expert_routing.py

Each rank's tokens travel to the expert that a gate picks, and back. The outputs and gradients are
compared with those of one process that holds every expert.
"""

import numpy as np

from mpicoll import ops

EXPERTS_A_RANK, TOKENS_A_RANK, WIDTH = 2, 24, 8

comm = ops.c_comm_init()
random = np.random.default_rng(0)
experts = random.normal(size=(comm.size * EXPERTS_A_RANK, WIDTH, WIDTH))
gate = random.normal(size=(WIDTH, len(experts)))
all_tokens, all_d_output = random.normal(size=(2, comm.size * TOKENS_A_RANK, WIDTH))


def own(array):
    return np.split(array, comm.size)[comm.rank]


# Sort the tokens by expert, and tell each rank how many to expect.
choice = (own(all_tokens) @ gate).argmax(1)
order = choice.argsort(kind="stable")
local_count = np.bincount(choice, minlength=len(experts))
global_count = ops.alltoall(local_count)


def dispatch(rows):
    """For each of this rank's experts, the rows that all ranks have for it."""
    arrived = ops.global_scatter(rows[order], local_count, global_count)
    return np.split(arrived, global_count.reshape(comm.size, -1).sum(0).cumsum()[:-1])


def combine(batches):
    """The experts' rows, back on their own ranks and in the tokens' order."""
    return ops.global_gather(np.concatenate(batches), local_count, global_count)[order.argsort()]


batches = dispatch(own(all_tokens))
output = combine([batch @ w for batch, w in zip(batches, own(experts), strict=True)])

# Each of the two operators is the other's gradient, with the same counts.
d_batches = dispatch(own(all_d_output))
d_tokens = combine([d @ w.T for d, w in zip(d_batches, own(experts), strict=True)])
d_experts = [batch.T @ d for batch, d in zip(batches, d_batches, strict=True)]

chosen = np.eye(len(experts))[(all_tokens @ gate).argmax(1)]
for result, expected in [
    (output, np.einsum("te,ti,eio->to", chosen, all_tokens, experts)),
    (d_tokens, np.einsum("te,to,eio->ti", chosen, all_d_output, experts)),
    (d_experts, np.einsum("te,ti,to->eio", chosen, all_tokens, all_d_output)),
]:
    np.testing.assert_allclose(result, own(expected), atol=1e-12)
ops.barrier()
if comm.rank == 0:
    print(f"{len(all_tokens)} tokens went through {len(experts)} experts, as in one process")
