"""This process's MPI library and launcher."""

from .mpi import load_mpi, running_mpi, start_mpi

__all__ = ["load_mpi", "running_mpi", "start_mpi"]
