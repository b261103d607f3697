"""Train a small language model whose every weight is split between the ranks.

    mpiexec -n 3 python examples/tensor_parallel.py

The embedding and the output layer are split by vocabulary, and the layer between them by hidden
unit. The losses and the trained weights are compared with those of one process.
"""

import numpy as np

from mpicoll import ops

VOCABULARY, WIDTH, HIDDEN, TOKENS, STEPS, RATE = 50, 16, 32, 64, 20, 0.5

random = np.random.default_rng(0)
ids = random.integers(VOCABULARY, size=TOKENS)
labels = (7 * ids + 3) % VOCABULARY
shapes = [(VOCABULARY, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (VOCABULARY, WIDTH)]
initial = [random.normal(0, 0.3, shape) for shape in shapes]


def parallel_step(table, up, down, head, first_id):
    """The loss, and the gradients of this rank's rows of each weight."""
    x = ops.mp_allreduce_sum(ops.c_embedding(table, ids, first_id, vocab_size=VOCABULARY))
    hidden = np.tanh(ops.c_identity(x) @ up.T)
    y = ops.mp_allreduce_sum(hidden @ down)
    softmax, loss = ops.c_softmax_with_cross_entropy(ops.c_identity(y) @ head.T, labels)

    # Backwards, c_identity becomes c_allreduce_sum, and mp_allreduce_sum does nothing.
    d_logits = ops.c_softmax_with_cross_entropy_grad(softmax, labels, 1 / TOKENS)
    d_y = ops.c_allreduce_sum(d_logits @ head)
    d_hidden = d_y @ down.T * (1 - hidden**2)
    d_table = ops.c_embedding_grad(table, ids, ops.c_allreduce_sum(d_hidden @ up), first_id)
    return loss.mean(), [d_table, d_hidden.T @ x, hidden.T @ d_y, d_logits.T @ y]


def serial_step(table, up, down, head):
    """The same in one process, in NumPy alone."""
    one_hot = np.eye(VOCABULARY)
    hidden = np.tanh(table[ids] @ up.T)
    softmax = np.exp(hidden @ down @ head.T)
    softmax /= softmax.sum(1, keepdims=True)
    d_logits = (softmax - one_hot[labels]) / TOKENS
    d_hidden = d_logits @ head @ down.T * (1 - hidden**2)
    return -np.log(softmax[np.arange(TOKENS), labels]).mean(), [
        one_hot[ids].T @ d_hidden @ up,
        d_hidden.T @ table[ids],
        hidden.T @ d_logits @ head,
        d_logits.T @ hidden @ down,
    ]


def train(step, weights, *arguments):
    losses = []
    for _ in range(STEPS):
        loss, gradients = step(*weights, *arguments)
        weights = [w - RATE * gradient for w, gradient in zip(weights, gradients, strict=True)]
        losses.append(loss)
    return losses, weights


def own_rows(array):
    return np.array_split(array, comm.size)[comm.rank]


comm = ops.c_comm_init()
first_id = own_rows(np.arange(VOCABULARY))[0]
losses, shards = train(parallel_step, [own_rows(w) for w in initial], first_id)

serial_losses, weights = train(serial_step, initial)
np.testing.assert_allclose(losses, serial_losses, rtol=1e-9)
for shard, whole in zip(shards, weights, strict=True):
    np.testing.assert_allclose(shard, own_rows(whole), atol=1e-9)
ops.barrier()
if comm.rank == 0:
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} on {comm.size} ranks, as in one process")
