"""The programs that twolevel writes, read without running them, up to 1,024 ranks."""

import random
from collections import defaultdict

import numpy as np
import pytest

from benchmarks.paper_cluster import PaperCluster, in_blocks
from mpicoll.collectives import COLLECTIVES
from mpicoll.dtypes import BFLOAT16
from mpicoll.kernels.native.programs import AWAIT, FINISH, RECEIVE, SEND
from mpicoll.kernels.twolevel.routes import Placement, Routes
from mpicoll.kernels.twolevel.tree import Node, Tree
from tests.jobs.hosts import costs

KIB, MIB = 1 << 10, 1 << 20
NAMES = [name for name in COLLECTIVES if name != "barrier"]
EVEN = [name for name in NAMES if not COLLECTIVES[name].uneven]


def test_the_tree_pairs_neighbours_and_carries_the_odd_one():
    tree = Tree(range(7))
    assert tree.children(tree.root) == (Node(0, 4), Node(4, 7))
    assert tree.children(Node(4, 7)) == (Node(4, 6), Node(6, 7))
    assert tree.cover([1, 2, 3, 4, 5, 6]) == [Node(1, 2), Node(2, 4), Node(4, 7)]


@pytest.mark.parametrize("seed", range(12))
def test_on_any_layout_each_send_meets_a_receive_of_its_length(seed):
    draw = random.Random(seed)
    hosts = [draw.randrange(2 + seed) for _ in range(draw.randint(2, 20))]
    hosts = sorted(hosts) if seed % 2 else hosts
    cluster = PaperCluster(hosts)
    for name in NAMES:
        block = draw.choice([1, 500, 40_001, 700_001])
        options = {
            "dtype": draw.choice([np.float32, BFLOAT16, np.int8, np.complex128]),
            "root": draw.randrange(len(hosts)),
        }
        lengths = {SEND: defaultdict(list), RECEIVE: defaultdict(list)}
        for rank in range(len(hosts)):
            for action, peer, nbytes, _ in cluster.events(rank, name, block, **options):
                if action == FINISH:
                    continue
                assert hosts[peer] != hosts[rank] or name.endswith("scan")
                lengths[action][(rank, peer) if action == SEND else (peer, rank)].append(nbytes)
        assert lengths[SEND].keys() == lengths[RECEIVE].keys()
        planner = cluster.planners[0]
        for pair, sent in lengths[SEND].items():
            for length, room in zip(sent, lengths[RECEIVE][pair], strict=True):
                assert length == room or length <= room == costs.NOTE + planner.capacity


@pytest.mark.parametrize(("hosts", "per_host"), [(128, 8), (16, 64), (1024, 1)])
def test_allreduce_costs_what_the_formulas_say(hosts, per_host):
    ranks, rounds = range(per_host), costs.rounds(hosts)
    cluster = PaperCluster(in_blocks(hosts, per_host), ranks)
    assert cluster.sent(ranks, "allreduce", 2) == [costs.NOTE + 8] * rounds
    large = cluster.sent(ranks, "allreduce", 16 * MIB)
    assert large.count(costs.NOTE) == rounds * (2 if per_host == 1 else 1)
    large = [nbytes for nbytes in large if nbytes != costs.NOTE]
    assert sum(large) == pytest.approx(2 * costs.share(hosts) * 64 * MIB, rel=0.01)
    assert max(large) <= costs.LONGEST_MESSAGE
    over_rdma = PaperCluster(in_blocks(hosts, per_host), ranks, has_rdma=True)
    parts = [n for n in over_rdma.sent(ranks, "allreduce", 16 * MIB) if n != costs.NOTE]
    assert len(parts) % (2 * rounds - 1) == 0 and max(parts) > costs.LONGEST_MESSAGE
    assert costs.are_messages_for(len(large), len(parts), sum(large))


@pytest.mark.parametrize("hosts", [3, 13, 33, 49, 67])
def test_binary_blocks_bring_each_position_of_every_host_to_its_owner_once(hosts):
    tree = Tree(range(hosts))
    routes = [Routes(Placement(range(hosts), host), tree) for host in range(hosts)]
    held = [{position: [host] for position in range(routes[0].core)} for host in range(hosts)]
    for stages in zip(*(each.stages for each in routes), strict=True):
        for host, stage in enumerate(stages):
            for receiver, positions, nodes in stage.sends:
                assert (host, positions, nodes) in stages[receiver].receives
                for position in positions:
                    inputs = held[host].pop(position)
                    assert sorted(inputs) == [leaf for node in nodes for leaf in range(*node)]
                    held[receiver][position] += inputs
    for position, owner in enumerate(routes[0].owners):
        assert sorted(held[owner].pop(position)) == list(range(hosts))
    assert not any(held)


@pytest.mark.parametrize("hosts", [513, 529, 545, 683, 769, 999, 1023])
def test_no_number_of_hosts_takes_twice_the_messages_of_1024(hosts):
    # The busiest hosts are at the ends of the binary blocks.
    starts = {hosts >> bit << bit for bit in range(11)}
    ranks = {rank for start in starts for rank in (start - 1, start) if 0 <= rank < hosts}
    cluster = PaperCluster(range(hosts), ranks)
    usual = PaperCluster(range(1024), [0]).sent([0], "allreduce", MIB)
    for rank in ranks:
        sent = cluster.sent([rank], "allreduce", MIB)
        assert len(sent) <= 2 * len(usual)
        assert sum(sent) <= 1.07 * sum(usual)


@pytest.mark.parametrize(("per_host", "dtype"), [(1, "f4"), (64, "f4"), (6, "f8"), (8, "f2")])
def test_an_allreduce_of_64_kib_on_1024_hosts_takes_10_rounds(per_host, dtype):
    cluster = PaperCluster(in_blocks(1024, per_host), [0])
    for nbytes in (8 * KIB, 64 * KIB - 8, 64 * KIB):
        assert len(cluster.sent([0], "allreduce", nbytes // np.dtype(dtype).itemsize, dtype)) == 10


def test_a_short_alltoall_is_one_message_for_each_pair_of_hosts():
    ranks = range(16)
    sent = PaperCluster(in_blocks(64, 16), ranks).sent(ranks, "alltoall", 1)
    assert sorted(sent) == [costs.NOTE] * 6 + [16 * 16 * 4] * 63


@pytest.mark.parametrize("block", [2, 64 * KIB, 16 * MIB])
def test_no_rank_polls_all_256_of_its_host(block):
    cluster = PaperCluster(in_blocks(4, 256), [0, 1, 8, 64, 255])
    for rank in cluster.planners:
        for writer in cluster.programs(rank, "allreduce", block)[0]:
            writer.pack(int)
            phases = [step.phase for step in writer.steps if step.action == AWAIT]
            assert 1 <= max(map(phases.count, phases)) <= 17


def test_lanes_are_spread_over_a_hosts_ranks():
    cluster = PaperCluster(in_blocks(4, 32), range(32))
    lanes = [rank for rank in range(32) if cluster.sent([rank], "allreduce", 4 * MIB)]
    assert lanes == list(range(0, 32, 4))


@pytest.mark.parametrize("hosts", [3, 7, 13, 24, 43])
def test_a_small_reduction_among_any_number_of_hosts_sends_few_partial_results(hosts):
    cluster, rounds = PaperCluster(in_blocks(hosts, 2), range(0, 2 * hosts, 2)), costs.rounds(hosts)
    for leader in cluster.planners:
        sent = cluster.sent([leader], "allreduce", 1)
        assert len(sent) == rounds
        assert max(sent) <= costs.NOTE + 2 * rounds * 4


@pytest.mark.parametrize(
    ("hosts", "dtype", "op", "arrays"),
    [
        ([0, 1, 2, 3] * 4, np.float32, "sum", 4 + 1),
        ([0, 1, 2, 3] * 4, np.float32, "max", 1 + 1),
        ([0, 1, 2, 3] * 4, np.int32, "sum", 1 + 1),
        (in_blocks(4, 6), np.float32, "sum", 2 + 1),
        (in_blocks(4, 12), np.float32, "sum", 2 + 1),
        (in_blocks(4, 4), np.float16, "sum", 2 + 1),
        (in_blocks(4, 4), np.float16, "min", 1 + 1),
    ],
)
def test_other_layouts_and_dtypes_send_each_subtree_once(hosts, dtype, op, arrays):
    ranks = [rank for rank, host in enumerate(hosts) if host == 0]
    sent = PaperCluster(hosts).sent(ranks, "allreduce", 4 * MIB, dtype, op)
    nbytes = 4 * MIB * np.dtype(dtype).itemsize
    assert sum(sent) == pytest.approx(arrays * costs.share(4) * nbytes, rel=0.01)


@pytest.mark.parametrize("name", EVEN)
def test_a_program_grows_with_the_ranks_but_not_with_their_square_or_the_array(name):
    def steps(hosts, block):
        return len(PaperCluster(in_blocks(hosts, 8), [0]).programs(0, name, block)[0][-1].steps)

    assert steps(128, 4 * MIB) <= 4.5 * steps(32, 4 * MIB)
    assert steps(32, 1024 * MIB) <= 1.1 * steps(32, 4 * MIB)
