"""Smooth a periodic cube in Fourier space, with a distributed 3-D FFT and its inverse.

A rank holds a slab along axis 0, and transforms the other two. A transposition then gives it a slab
along axis 1, so that it can transform axis 0. The ranks need not divide the cube's length.
"""

import numpy as np
from common import main, share

SIZES = {"small": {"n": 16, "steps": 60}, "large": {"n": 96, "steps": 3}}


def initial(n):
    return np.random.default_rng(0).standard_normal((n, n, n)).astype(complex)


def damping(n):
    squares = np.fft.fftfreq(n) ** 2
    return np.exp(-(squares[:, None, None] + squares[:, None] + squares) / 10)


def prepare(rank, ranks, n, steps):
    own = share(n, rank, ranks)
    return initial(n)[own], damping(n)[:, own].copy(), steps


def smooth(slab, factors, steps, transpose, transpose_back):
    slab, pencils = slab.copy(), np.empty(factors.shape, complex)
    for _ in range(steps):
        np.fft.fftn(slab, axes=(1, 2), out=slab)
        transpose(slab, pencils)
        np.fft.fft(pencils, axis=0, out=pencils)
        pencils *= factors
        np.fft.ifft(pencils, axis=0, out=pencils)
        transpose_back(pencils, slab)
        np.fft.ifftn(slab, axes=(1, 2), out=slab)
    return slab


def with_mpicoll(comm, given, talk):
    def transpose(slab, pencils):
        with talk:
            comm.alltoallv(slab, split_axis=1, concat_axis=0, out=pencils)

    def transpose_back(pencils, slab):
        with talk:
            comm.alltoallv(pencils, split_axis=0, concat_axis=1, out=slab)

    return smooth(*given, transpose, transpose_back)


def with_mpi4py(comm, given, talk):
    from mpi4py import MPI

    def blocks(shape, axis):
        """A datatype for each rank's block of an array, so that nothing is packed by hand."""
        for rank in range(comm.size):
            own, lengths, starts = share(shape[axis], rank, comm.size), list(shape), [0, 0, 0]
            lengths[axis], starts[axis] = own.stop - own.start, own.start
            yield MPI.C_DOUBLE_COMPLEX.Create_subarray(shape, lengths, starts).Commit()

    of_slab, of_pencils = list(blocks(given[0].shape, 1)), list(blocks(given[1].shape, 0))

    def transpose(slab, pencils):
        with talk:
            comm.Alltoallw([slab, of_slab], [pencils, of_pencils])

    def transpose_back(pencils, slab):
        with talk:
            comm.Alltoallw([pencils, of_pencils], [slab, of_slab])

    result = smooth(*given, transpose, transpose_back)
    for datatype in of_slab + of_pencils:
        datatype.Free()
    return result


def check(results, n, steps):
    expected = np.fft.ifftn(np.fft.fftn(initial(n)) * damping(n) ** steps)
    assert np.allclose(np.concatenate(results), expected, rtol=0, atol=1e-11)


if __name__ == "__main__":
    main()
