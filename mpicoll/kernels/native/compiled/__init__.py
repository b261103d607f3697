"""The Numba source of the shared-memory backend. Only the process that builds it imports this.

It works on addresses and records, not on arrays, so one compilation serves every dtype and shape.
"""
