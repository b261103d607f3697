"""Shared memory inside each host, and MPI between hosts."""

from .backend import TwoLevel

__all__ = ["TwoLevel"]
