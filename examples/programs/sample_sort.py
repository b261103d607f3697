"""Sort batches of keys across the ranks, by regular sampling.

The ranks agree on splitters from samples of their sorted keys, exchange the buckets, and work out
where in the whole order their own keys begin. Every batch has other counts.
"""

import numpy as np
from common import main

SIZES = {"small": {"keys": 1000, "batches": 200}, "large": {"keys": 1_000_000, "batches": 3}}
SAMPLES = 64


def prepare(rank, ranks, keys, batches):
    random = np.random.default_rng(rank)
    lengths = random.integers(keys * 0.95, keys * 1.05, batches)
    return [random.integers(1 << 62, size=length) for length in lengths]


def sample(keys):
    return keys[:: len(keys) // SAMPLES][:SAMPLES].copy()


def bucket_counts(keys, samples):
    splitters = np.sort(samples)[SAMPLES::SAMPLES]
    return np.diff(keys.searchsorted(splitters), prepend=0, append=len(keys))


def with_mpicoll(comm, batches, talk):
    results = []
    for keys in map(np.sort, batches):
        own = sample(keys)
        with talk:
            samples = comm.allgather(own)
        counts = bucket_counts(keys, samples)
        with talk:
            keys = comm.alltoallv(keys, counts)
            start = comm.exscan(len(keys))
        keys.sort()
        results.append((start, keys))
    return results


def with_mpi4py(comm, batches, talk):
    from mpi4py import MPI

    samples, incoming = np.empty(SAMPLES * comm.size, int), np.empty(comm.size, int)
    results, length = [], np.empty(1, int)
    for keys in map(np.sort, batches):
        own = sample(keys)
        with talk:
            comm.Allgather(own, samples)
        counts = bucket_counts(keys, samples)
        with talk:
            comm.Alltoall(counts, incoming)
            lengths = incoming.tolist()
            length[0] = sum(lengths)
            sent, keys = keys, np.empty(length[0], keys.dtype)
            comm.Alltoallv([sent, counts.tolist()], [keys, lengths])
            comm.Exscan(MPI.IN_PLACE, length)
            start = length[0] if comm.rank else 0
        keys.sort()
        results.append((start, keys))
    return results


def check(results, keys, batches):
    inputs = [prepare(rank, len(results), keys, batches) for rank in range(len(results))]
    for batch in range(batches):
        expected = np.sort(np.concatenate([each[batch] for each in inputs]))
        starts, parts = zip(*(each[batch] for each in results), strict=True)
        assert np.array_equal(np.concatenate(parts), expected)
        assert list(starts) == np.cumsum([0, *map(len, parts[:-1])]).tolist()


if __name__ == "__main__":
    main()
