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
    x, share, rounds = np.ones(LARGE // 4, np.float32), costs.share(hosts), costs.rounds(hosts)

    def costs_of(call, barriers=1 + (comm.local_size == 1)):
        """Each host's messages and bytes beside barriers, and the chunks times the lanes."""
        messages, sent = counted(comm, call)
        chunks = [*comm._engine.channel._plans._programs.values()][-1].chunks
        notes = barriers * rounds
        return messages - notes, sent - notes * costs.NOTE, chunks * comm.local_size

    def near(arrays):
        return pytest.approx(arrays * LARGE, rel=0.01)

    once, part = costs.scatter_parts(hosts), x[: len(x) // comm.size]
    for call, parts, arrays in [
        (lambda: comm.allreduce(x), costs.allreduce_parts(hosts), 2 * share),
        (lambda: comm.reduce_scatter(x), once, share),
        (lambda: comm.allgather(part), once, share),
    ]:
        messages, sent, turns = costs_of(call)
        assert sent == near(arrays)
        assert all(map(costs.are_messages_for, messages, [parts * turns] * hosts, sent))
    messages, sent, turns = costs_of(lambda: comm.alltoall(x), barriers=2)
    assert set(messages) == {(comm.size - comm.local_size) * turns}
    assert sent == near(comm.local_size * share)
    messages, sent, turns = costs_of(lambda: comm.broadcast(x, root=1))
    assert max(messages) == min(2, hosts - 1) * turns
    assert sum(sent) == near(hosts - 1) and max(sent) == near(min(2, hosts - 1))
    messages, sent, turns = costs_of(lambda: comm.reduce(x, root=1))
    assert max(messages) <= (once + 1) * turns and max(sent) <= (share + 0.51) * LARGE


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
