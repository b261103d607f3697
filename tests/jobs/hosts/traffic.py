"""Count the messages and bytes that each host really sends: `traffic.py LAYOUT...`."""

import sys

import numpy as np
import pytest

import mpicoll
from benchmarks.paper_cluster import PaperCluster
from mpicoll.kernels.twolevel.network import has_rdma
from tests.jobs.hosts import costs
from tests.jobs.hosts.layouts import laid_out

SMALL, SHORT, LARGE = 96, 4 << 10, 3 << 20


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
    """Also that the programs as read on paper send just what the compiled ones do."""
    x, share = np.ones(LARGE // 4, np.float32), costs.share(hosts)
    paper = PaperCluster(comm.hosts, has_rdma=has_rdma())

    def arrays_sent(name, x, block, **options):
        messages, sent = counted(comm, lambda: getattr(comm, name)(x, **options))
        for host, ranks in enumerate(paper.planners[0].placement.hosts):
            read = paper.sent(ranks, name, block, **options)
            assert (messages[host], sent[host]) == (len(read), sum(read)), name
        return sent / LARGE

    def near(arrays):
        return pytest.approx(arrays, rel=0.01)

    block, is_even = len(x) // comm.size, hosts.bit_count() == 1
    sent = arrays_sent("allreduce", x, len(x))
    assert sum(sent) == near(2 * (hosts - 1)) and max(sent) <= (2 * share if is_even else 2) + 0.01
    for name, given in (("reduce_scatter", x), ("allgather", x[:block])):
        sent = arrays_sent(name, given, block)
        assert sent == near(share) if is_even else max(sent) <= 1 + 2 / hosts
    assert arrays_sent("alltoall", x, block) == near(comm.local_size * share)
    arrays_sent("alltoall", x[: comm.size * SHORT // 4], SHORT // 4)
    sent = arrays_sent("broadcast", x, len(x), root=1)
    assert sum(sent) == near(hosts - 1) and max(sent) == near(min(2, hosts - 1))
    assert max(arrays_sent("reduce", x, len(x), root=1)) <= 1.51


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
