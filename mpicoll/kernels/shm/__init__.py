"""Collectives and messages through memory that the ranks of one host share."""

from .backend import SharedMemory

__all__ = ["SharedMemory"]
