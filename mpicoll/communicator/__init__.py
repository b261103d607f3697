"""The calls that users make on a ring."""

from .ring import Communicator, by_id

__all__ = ["Communicator", "by_id"]
