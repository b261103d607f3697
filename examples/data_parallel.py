"""Train a small NumPy network with each rank on its own share of the data.

    mpirun -n 2 python examples/data_parallel.py
    MPICOLL_BACKEND=reference mpirun -n 2 python examples/data_parallel.py

Both print the same digest: the weights agree bit for bit, on every rank and on either backend.
"""

import hashlib

import numpy as np

import mpicoll

SAMPLES, FEATURES, HIDDEN = 2000, 16, 32
STEPS, LEARNING_RATE = 200, 0.5


def make_data():
    """Points, and whether each lies in the two opposite quadrants of its first two features."""
    points = np.random.default_rng(0).standard_normal((SAMPLES, FEATURES), np.float32)
    return points, (points[:, :1] * points[:, 1:2] > 0).astype(np.float32)


def make_weights():
    random = np.random.default_rng(1)
    shapes = [(FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, 1), (1,)]
    return [0.3 * random.standard_normal(shape, np.float32) for shape in shapes]


def loss_and_gradients(weights, points, labels):
    """The cross-entropy and its gradients, summed over the given samples."""
    first, first_bias, second, second_bias = weights
    hidden = np.maximum(points @ first + first_bias, 0)
    logits = hidden @ second + second_bias
    loss = np.sum(np.logaddexp(0, logits) - labels * logits)
    error = 1 / (1 + np.exp(-logits)) - labels
    back = error @ second.T * (hidden > 0)
    return loss, [points.T @ back, back.sum(0), hidden.T @ error, error.sum(0)]


def main():
    with mpicoll.init() as comm:
        # Only rank 0 reads the data. The shares need not be equal.
        is_root = comm.rank == 0
        points, labels = (comm.scatterv(part) for part in (make_data() if is_root else [None] * 2))
        weights = comm.broadcast_object(make_weights() if is_root else None)

        for step in range(STEPS + 1):
            loss, gradients = loss_and_gradients(weights, points, labels)
            comm.allreduce_many(gradients, out=gradients)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight -= LEARNING_RATE / SAMPLES * gradient
            if step % 50 == 0:
                total = comm.reduce(loss)
                if is_root:
                    print(f"step {step:3}  loss {total / SAMPLES:.4f}")

        digest = hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()
        digests = set(comm.allgather_object(digest[:16]))
        if is_root:
            print(f"{comm.size} rank(s) on {comm.backend}; weights: {', '.join(sorted(digests))}")


if __name__ == "__main__":
    main()
