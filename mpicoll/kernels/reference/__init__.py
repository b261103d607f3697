"""The ground truth: MPI moves bytes and NumPy reduces them."""

from .collectives import Reference

__all__ = ["Reference"]
