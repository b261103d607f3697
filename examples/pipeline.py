"""Train a two-layer network as a two-stage pipeline of micro-batches.

    mpiexec -n 2 python examples/pipeline.py

The first rank holds the first layer and the last rank the second. Activations go forwards and
their gradients come back. The trained weights are compared with those of one process.
"""

import numpy as np

from mpicoll import ops

SAMPLES, INPUTS, HIDDEN, OUTPUTS, MICRO_BATCHES, STEPS, RATE = 32, 8, 16, 4, 4, 20, 0.1

random = np.random.default_rng(0)
x = random.normal(size=(SAMPLES, INPUTS))
target = np.sin(x[:, :OUTPUTS])
initial = random.normal(0, 0.3, (INPUTS, HIDDEN)), random.normal(0, 0.3, (HIDDEN, OUTPUTS))

comm = ops.c_comm_init()
FIRST, SECOND = 0, comm.size - 1
BOUNDARY = {"out_shape": [SAMPLES // MICRO_BATCHES, HIDDEN], "dtype": "float64"}


def first_stage_forward(weight):
    """Send each micro-batch on, and go on to the next without waiting."""
    activations = []
    for batch in np.split(x, MICRO_BATCHES):
        activations.append(np.tanh(batch @ weight))
        ops.send_v2(activations[-1], SECOND, use_calc_stream=False)
    return activations


def second_stage(weight):
    gradient = np.zeros_like(weight)
    for wanted in np.split(target, MICRO_BATCHES):
        hidden = ops.recv_v2(FIRST, **BOUNDARY)
        d_output = (hidden @ weight - wanted) / SAMPLES
        ops.send_v2(d_output @ weight.T, FIRST, use_calc_stream=False)
        gradient += hidden.T @ d_output
    return gradient


def first_stage_backward(activations):
    pairs = zip(np.split(x, MICRO_BATCHES), activations, strict=True)
    return sum(batch.T @ (ops.recv_v2(SECOND, **BOUNDARY) * (1 - h**2)) for batch, h in pairs)


def serial_training(first, second):
    for _ in range(STEPS):
        hidden = np.tanh(x @ first)
        d_output = (hidden @ second - target) / SAMPLES
        first = first - RATE * x.T @ (d_output @ second.T * (1 - hidden**2))
        second = second - RATE * hidden.T @ d_output
    return first, second


def loss(first, second):
    return ((np.tanh(x @ first) @ second - target) ** 2).mean()


first, second = initial
for _ in range(STEPS):
    if comm.rank == FIRST:
        activations = first_stage_forward(first)
    if comm.rank == SECOND:
        second = second - RATE * second_stage(second)
    if comm.rank == FIRST:
        first = first - RATE * first_stage_backward(activations)
    ops.c_sync_comm_stream()

trained = ops.c_broadcast(first, root=FIRST), ops.c_broadcast(second, root=SECOND)
for weight, expected in zip(trained, serial_training(*initial), strict=True):
    np.testing.assert_allclose(weight, expected, atol=1e-12)
if comm.rank == 0:
    print(f"loss {loss(*initial):.4f} -> {loss(*trained):.4f} in two stages, as in one process")
