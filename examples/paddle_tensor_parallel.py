"""Train a small Paddle language model whose every weight is split between the ranks.

    mpiexec -n 3 python examples/paddle_tensor_parallel.py [eager|to_static|full_graph]

The embedding and the loss are split by vocabulary, and the layer between them by hidden unit.
The losses and the trained weights are compared with those of one process.
"""

import argparse

import numpy as np
import paddle

import mpicoll
from mpicoll.paddle import ops

VOCABULARY, WIDTH, HIDDEN, TOKENS, STEPS = 50, 16, 32, 64, 20


class Whole(paddle.nn.Layer):
    def __init__(self, weights):
        super().__init__()
        self.table, self.up, self.down, self.head = (
            self.create_parameter(
                w.shape, dtype="float64", default_initializer=paddle.nn.initializer.Assign(w)
            )
            for w in weights
        )

    def forward(self, ids, labels):
        y = (self.table[ids] @ self.up.T).tanh() @ self.down
        return paddle.nn.functional.cross_entropy(y @ self.head.T, labels)


class Sharded(Whole):
    """Holds this rank's rows of each weight. Every rank computes the same loss."""

    def __init__(self, weights):
        super().__init__([own_rows(w) for w in weights])
        self.first_id = int(own_rows(np.arange(VOCABULARY))[0])

    def forward(self, ids, labels):
        x = ops.mp_allreduce_sum(ops.c_embedding(self.table, ids, self.first_id, VOCABULARY))
        y = ops.mp_allreduce_sum((ops.c_identity(x) @ self.up.T).tanh() @ self.down)
        _, losses = ops.c_softmax_with_cross_entropy(ops.c_identity(y) @ self.head.T, labels)
        return losses.mean()


def own_rows(array):
    return np.array_split(array, comm.size)[comm.rank]


def train(model):
    optimizer = paddle.optimizer.Momentum(0.25, parameters=model.parameters())
    losses = []
    for _ in range(STEPS):
        loss = model(ids, (7 * ids + 3) % VOCABULARY)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "mode", nargs="?", default="eager", choices=["eager", "to_static", "full_graph"]
)
mode = parser.parse_args().mode

comm = mpicoll.init()
random = np.random.default_rng(0)
ids = paddle.to_tensor(random.integers(VOCABULARY, size=TOKENS))
initial = [
    random.normal(0, 0.3, (rows, WIDTH)) for rows in (VOCABULARY, HIDDEN, HIDDEN, VOCABULARY)
]

sharded, whole = Sharded(initial), Whole(initial)
if mode != "eager":
    sharded = paddle.jit.to_static(sharded, full_graph=mode == "full_graph")
losses = train(sharded)

np.testing.assert_allclose(losses, train(whole), rtol=1e-9)
for shard, weight in zip(sharded.parameters(), whole.parameters(), strict=True):
    np.testing.assert_allclose(shard.numpy(), own_rows(weight.numpy()), atol=1e-9)
comm.barrier()
if comm.rank == 0:
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f} on {comm.size} ranks, as in one process")
