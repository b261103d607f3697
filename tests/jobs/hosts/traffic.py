"""Count the messages and bytes that each host really sends: `traffic.py LAYOUT...`."""

import sys

import numpy as np
import pytest

import mpicoll
from tests.jobs.hosts import costs
from tests.jobs.hosts.layouts import laid_out

SMALL, LARGE = 96, 3 << 20


def counted(comm, call):
    """For each host, the messages and the bytes of `call`."""
    channel = comm._engine.channel
    before = np.array(channel.traffic)
    call()
    ranks = comm.allgather((channel.traffic - before)[None])
    hosts = np.array(comm.hosts)
    return np.array([ranks[hosts == name].sum(0) for name in dict.fromkeys(comm.hosts)]).T


def check_small(comm, hosts):
    x, rounds = np.ones(SMALL // 4, np.float32), costs.rounds(hosts)
    notes, part = rounds * costs.NOTE, x[: len(x) // comm.size]

    def nbytes(call):
        messages, sent = counted(comm, call)
        assert set(messages) == {rounds}
        return sent - notes

    assert set(nbytes(comm.barrier)) == {0}
    assert set(nbytes(lambda: comm.allgather(part))) == {SMALL // hosts * (hosts - 1)}
    assert sum(nbytes(lambda: comm.broadcast(x, root=1))) == SMALL * (hosts - 1)
    assert set(nbytes(lambda: comm.alltoall(x))) == {SMALL * comm.local_size * (hosts - 1)}
    for call in (comm.allreduce, comm.reduce, comm.reduce_scatter):
        sent = nbytes(lambda call=call: call(x))
        assert rounds * SMALL <= min(sent) <= max(sent) <= 2 * rounds * SMALL
        assert max(sent) == rounds * SMALL or hosts.bit_count() > 1


def check_large(comm, hosts):
    x, share = np.ones(LARGE // 4, np.float32), costs.share(hosts)

    def costs_of(call):
        """For each host, its messages for each chunk and lane, and the arrays that it sends."""
        messages, sent = counted(comm, call)
        chunks = [*comm._engine.channel._plans._programs.values()][-1].chunks
        return (messages - costs.rounds(hosts)) / (chunks * comm.local_size), sent / LARGE

    def near(value):
        return pytest.approx(value, rel=0.01)

    once, part = costs.scatter_messages(hosts), x[: len(x) // comm.size]
    for call, each_lane, arrays in [
        (lambda: comm.allreduce(x), costs.allreduce_messages(hosts), 2 * share),
        (lambda: comm.reduce_scatter(x), once, share),
        (lambda: comm.allgather(part), once, share),
        (lambda: comm.alltoall(x), comm.size - comm.local_size, comm.local_size * share),
    ]:
        messages, sent = costs_of(call)
        assert set(messages) == {each_lane} and sent == near(arrays)
    messages, sent = costs_of(lambda: comm.broadcast(x, root=1))
    assert max(messages) == min(2, hosts - 1)
    assert sum(sent) == near(hosts - 1) and max(sent) == near(min(2, hosts - 1))
    messages, sent = costs_of(lambda: comm.reduce(x, root=1))
    assert max(messages) <= once + 1 and max(sent) <= share + 0.51


if __name__ == "__main__":
    world = mpicoll.init(timeout=60)
    for layout in sys.argv[1:]:
        if (comm := laid_out(world, layout)) is not None:
            with comm:
                check_small(comm, len(set(layout)))
                check_large(comm, len(set(layout)))
                if comm.rank == 0:
                    print(layout, flush=True)
        world.barrier()
