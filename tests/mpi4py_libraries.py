"""A real job with each library that takes an mpi4py communicator, checked against NumPy.

    mpicoll run -n 3 --profile -m tests.mpi4py_libraries h5py petsc4py mpi4py_fft heat

The libraries must be built for the MPI that mpi4py loads, as conda-forge's are.
"""

import shutil
import sys
import tempfile

import numpy as np
from mpi4py import MPI

import mpicoll

world = MPI.COMM_WORLD


def h5py_job():
    """Write uneven rows of one file collectively, and read them all back."""
    import h5py

    folder = world.bcast(tempfile.mkdtemp() if world.rank == 0 else None)
    rows = np.random.default_rng(world.rank).random((100 + world.rank, 16))
    counts, start = world.allgather(len(rows)), world.exscan(len(rows)) or 0
    with h5py.File(f"{folder}/rows.h5", "w", driver="mpio", comm=world) as file:
        dataset = file.create_dataset("rows", (sum(counts), 16), "f8")
        with dataset.collective:
            dataset[start : start + len(rows)] = rows
    everything = np.empty((sum(counts), 16))
    world.Allgatherv(rows, [everything, [16 * count for count in counts]])
    with h5py.File(f"{folder}/rows.h5", "r", driver="mpio", comm=world) as file:
        np.testing.assert_array_equal(file["rows"][:], everything)
    world.Barrier()
    if world.rank == 0:
        shutil.rmtree(folder)


def petsc4py_job():
    """Solve a Poisson problem by conjugate gradients, on a communicator made from the world."""
    from petsc4py import PETSc

    n, comm = 200, world.Split(0, -world.rank)
    matrix = PETSc.Mat().createAIJ([n, n], nnz=(3, 2), comm=comm)
    for i in range(*matrix.getOwnershipRange()):
        for j in range(max(i - 1, 0), min(i + 2, n)):
            matrix[i, j] = 2.0 if i == j else -1.0
    matrix.assemble()
    x, b = matrix.createVecs()
    b.set(1.0)
    solver = PETSc.KSP().create(comm)
    solver.setOperators(matrix)
    solver.setType("cg")
    solver.setTolerances(rtol=1e-12)
    solver.solve(b, x)
    # PETSc's own duplicate, which PETSc frees.
    inner, whole = matrix.getComm().tompi4py(), np.empty(n)
    inner.Allgatherv(x.array_r, [whole, inner.allgather(x.getLocalSize())])
    i = np.arange(1, n + 1)
    np.testing.assert_allclose(whole, i * (n + 1 - i) / 2, rtol=1e-8)
    for each in (solver, matrix, x, b):
        each.destroy()
    comm.Free()


def mpi4py_fft_job():
    """A three-dimensional transform on pencils, there and back."""
    from mpi4py_fft import PFFT, newDistArray

    field = np.random.default_rng(0).random((24, 20, 16))
    fft = PFFT(world, field.shape, dtype=float)
    u = newDistArray(fft, False)
    u[:] = field[u.local_slice()]
    spectrum = fft.forward(u, normalize=False)
    np.testing.assert_allclose(spectrum, np.fft.rfftn(field)[fft.local_slice(True)], atol=1e-9)
    back = fft.backward(spectrum.copy(), normalize=True)
    np.testing.assert_allclose(world.allreduce(float((back**2).sum())), (field**2).sum())
    fft.destroy()


def heat_job():
    """Statistics, a product, a change of split, a sort and k-means on split arrays."""
    import heat as ht

    points = np.random.default_rng(0).normal(size=(90, 4)) + 20 * (np.arange(90) % 3)[:, None]
    x = ht.array(points, split=0)
    np.testing.assert_allclose(x.mean(axis=0).numpy(), points.mean(axis=0))
    np.testing.assert_allclose((x.T @ x).numpy(), points.T @ points)
    np.testing.assert_array_equal(ht.resplit(x, 1).numpy(), points)
    np.testing.assert_array_equal(ht.sort(x, axis=0)[0].numpy(), np.sort(points, axis=0))
    np.testing.assert_allclose(ht.cumsum(x, 0).numpy(), points.cumsum(0))
    assert ht.argmax(x).item() == points.argmax()
    labels = ht.cluster.KMeans(3, init=ht.array(points[:3])).fit_predict(x).numpy()
    np.testing.assert_array_equal(labels.ravel(), np.arange(90) % 3)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[f"{name}_job"]()
        # Raises unless the collectives are mpicoll's.
        with np.testing.assert_raises(mpicoll.MismatchError):
            world.Allreduce(MPI.IN_PLACE, np.zeros(1), MPI.MAX if world.rank else MPI.SUM)
        if world.rank == 0:
            print(f"{name}: passed on {world.size} ranks", flush=True)
