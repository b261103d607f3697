"""The formulas of docs/clusters.md, for hosts that each hold an aligned power of two of ranks."""

from math import ceil, log2

NOTE = 16
LONGEST_MESSAGE = 63 << 10


def rounds(hosts):
    return ceil(log2(hosts))


def scatter_parts(hosts):
    """For each lane and chunk, with hosts = 2**a * m and m odd: a + m - 1."""
    halvings = (hosts & -hosts).bit_length() - 1
    return halvings + (hosts >> halvings) - 1


def allreduce_parts(hosts):
    """Among a power of two, the last exchange of the scatter is also the first of the gather."""
    return 2 * scatter_parts(hosts) - (hosts.bit_count() == 1)


def are_messages_for(messages, parts, nbytes):
    """Whether `parts` of `nbytes` in all make `messages`, when each is cut into the fewest."""
    return max(parts, nbytes / LONGEST_MESSAGE) <= messages <= parts + nbytes // LONGEST_MESSAGE


def share(hosts):
    return (hosts - 1) / hosts
