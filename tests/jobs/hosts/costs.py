"""The formulas of docs/clusters.md, for hosts that each hold an aligned power of two of ranks."""

from math import ceil, log2

NOTE = 16
LONGEST_MESSAGE = 63 << 10


def rounds(hosts):
    return ceil(log2(hosts))


def are_messages_for(messages, parts, nbytes):
    """Whether `parts` of `nbytes` in all make `messages`, when each is cut into the fewest."""
    return max(parts, nbytes / LONGEST_MESSAGE) <= messages <= parts + nbytes // LONGEST_MESSAGE


def share(hosts):
    return (hosts - 1) / hosts
