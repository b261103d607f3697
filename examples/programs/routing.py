"""Pass batches of tokens through a mixture of experts, one on each rank.

A gate picks each token's expert. The tokens travel there and back, with other counts in each batch.
"""

import numpy as np
from common import main

SIZES = {
    "small": {"tokens": 64, "width": 32, "batches": 300},
    "large": {"tokens": 4096, "width": 256, "batches": 8},
}


def weights(ranks, width):
    """The gate, and all the experts."""
    random = np.random.default_rng(0)
    gate = np.linalg.qr(random.standard_normal((width, ranks), np.float32))[0]
    return gate, random.standard_normal((ranks, width, width), np.float32) / np.float32(width**0.5)


def prepare(rank, ranks, tokens, width, batches):
    (gate, experts), random = weights(ranks, width), np.random.default_rng([1, rank])
    lengths = random.integers(tokens * 0.95, tokens * 1.05, batches)
    return gate, experts[rank], [random.standard_normal((n, width), np.float32) for n in lengths]


def run_layer(gate, expert, batches, dispatch, combine):
    results = []
    for tokens in batches:
        choice = (tokens @ gate).argmax(1)
        order, counts = choice.argsort(), np.bincount(choice, minlength=gate.shape[1])
        arrived, incoming = dispatch(tokens[order], counts)
        results.append(result := np.empty_like(tokens))
        result[order] = combine(np.maximum(arrived @ expert, 0), incoming, counts)
    return results


def with_mpicoll(comm, given, talk):
    def dispatch(tokens, counts):
        with talk:
            return comm.alltoallv(tokens, counts, return_counts=True)

    def combine(outputs, incoming, counts):
        with talk:
            return comm.alltoallv(outputs, incoming)

    return run_layer(*given, dispatch, combine)


def with_mpi4py(comm, given, talk):
    from mpi4py import MPI

    width = len(given[1])
    token, incoming = MPI.FLOAT.Create_contiguous(width).Commit(), np.empty(comm.size, int)

    def exchange(rows, sent, received):
        result = np.empty((sum(received), width), np.float32)
        comm.Alltoallv([rows, sent, token], [result, received, token])
        return result

    def dispatch(tokens, counts):
        with talk:
            comm.Alltoall(counts, incoming)
            received = incoming.tolist()
            return exchange(tokens, counts.tolist(), received), received

    def combine(outputs, incoming, counts):
        with talk:
            return exchange(outputs, incoming, counts.tolist())

    results = run_layer(*given, dispatch, combine)
    token.Free()
    return results


def check(results, tokens, width, batches):
    gate, experts = weights(len(results), width)
    for rank, outputs in enumerate(results):
        *_, inputs = prepare(rank, len(results), tokens, width, batches)
        for batch, found in zip(inputs, outputs, strict=True):
            expected = np.maximum(batch @ experts, 0)[(batch @ gate).argmax(1), range(len(batch))]
            assert np.allclose(found, expected, rtol=0, atol=1e-4)


if __name__ == "__main__":
    main()
