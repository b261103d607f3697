"""The programs that twolevel writes, read without running them, up to 1,024 ranks."""

import random
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from mpicoll.collectives import COLLECTIVES
from mpicoll.dispatch.routed import flat_call
from mpicoll.dtypes import BFLOAT16
from mpicoll.kernels.native.programs import RECEIVE, SEND
from mpicoll.kernels.twolevel.planner import Planner
from mpicoll.kernels.twolevel.routes import Placement
from mpicoll.kernels.twolevel.tree import Node, Tree
from mpicoll.kernels.twolevel.writer import Site
from tests.jobs.hosts import costs

MIB = 1 << 20
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": MIB}
EVEN = [name for name, each in COLLECTIVES.items() if not each.uneven and name != "barrier"]


class Cluster:
    def __init__(self, hosts, ranks=None):
        """Planners for `ranks`, or all, of a ring whose ranks are on `hosts`."""
        self.size = len(hosts)
        self.planners = {r: Planner(Placement(hosts, r), int) for r in ranks or range(self.size)}
        everyone = [planner.own_nodes() for planner in self.planners.values()]
        for planner in self.planners.values():
            planner.hear(everyone)

    def write(self, rank, name, block, dtype=np.float32, op="sum", root=0):
        planner, collective = self.planners[rank], COLLECTIVES[name]
        mates = dict.fromkeys(planner.placement.mates, 0)
        room = range(planner.staging_bytes() * len(mates) * (len(mates) > 1))
        site = Site([(each, 0) for each in range(self.size)], rank, mates, mates, room)
        reduction = op if collective.reduces else None
        call = flat_call(collective, np.dtype(dtype), reduction, root, rank, self.size, block, 0)
        return planner.write(site, call)

    def transfers(self, rank, *call, **options):
        """Each (action, peer, bytes), in the order in which the rank begins them."""
        writer = self.write(rank, *call, **options)
        steps = [step for step in writer.steps if step.action in (SEND, RECEIVE)]
        for beat in range(writer.pack(int)[1]):
            for step in steps:
                chunk, (width, limit, stride) = beat - step.phase, step.extent
                if 0 <= chunk < writer.chunks and (count := min(width, limit - chunk * stride)) > 0:
                    yield step.action, step.subject, count * step.scale

    def sent(self, ranks, *call, **options):
        transfers = (each for rank in ranks for each in self.transfers(rank, *call, **options))
        return [nbytes for action, _, nbytes in transfers if action == SEND]


def in_blocks(hosts, per_host):
    return [rank // per_host for rank in range(hosts * per_host)]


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
    cluster = Cluster(hosts)
    for name in EVEN:
        block = draw.choice([1, 500, 40_001, 700_001])
        options = {
            "dtype": draw.choice([np.float32, BFLOAT16, np.int8, np.complex128]),
            "root": draw.randrange(len(hosts)),
        }
        lengths = {SEND: defaultdict(list), RECEIVE: defaultdict(list)}
        for rank in range(len(hosts)):
            for action, peer, nbytes in cluster.transfers(rank, name, block, **options):
                assert hosts[peer] != hosts[rank]
                lengths[action][(rank, peer) if action == SEND else (peer, rank)].append(nbytes)
        assert lengths[SEND].keys() == lengths[RECEIVE].keys()
        room = [costs.NOTE + cluster.planners[0].capacity]
        for pair, sent in lengths[SEND].items():
            received = lengths[RECEIVE][pair]
            assert sent == received or (received == room and len(sent) == 1 and sent <= room)


@pytest.mark.parametrize(("hosts", "per_host"), [(128, 8), (16, 64), (1024, 1), (96, 8), (7, 4)])
def test_allreduce_costs_what_the_formulas_say(hosts, per_host):
    ranks = range(per_host)
    cluster = Cluster(in_blocks(hosts, per_host), ranks)
    small = cluster.sent(ranks, "allreduce", 2)
    assert len(small) == costs.rounds(hosts)
    if hosts.bit_count() == 1:
        assert set(small) == {costs.NOTE + 8}
    large = cluster.sent(ranks, "allreduce", 16 * MIB)
    if per_host == 1:
        assert [large.pop() for _ in small] == [costs.NOTE] * len(small)
    assert sum(large) == pytest.approx(2 * costs.share(hosts) * 64 * MIB, rel=0.01)
    chunks, lanes = cluster.write(0, "allreduce", 16 * MIB).chunks, min(per_host, 8)
    parts = chunks * lanes * costs.allreduce_parts(hosts)
    assert costs.are_messages_for(len(large), parts, sum(large))
    assert max(large) <= costs.LONGEST_MESSAGE


def test_the_prediction_in_the_docs_follows_from_the_programs():
    page = (Path(__file__).parents[2] / "docs/clusters.md").read_text().replace(",", "")
    row = r"^\| (\d+) hosts of (\d+)( round-robin)? \| (\d+) (\w+) \| (\d+) \| (\d+) \| (\d+) \|$"
    rows = re.findall(row, page, re.M)
    assert len(rows) == 9
    for hosts, per_host, cyclic, size, unit, *stated in rows:
        hosts, per_host = int(hosts), int(per_host)
        layout = [*range(hosts)] * per_host if cyclic else in_blocks(hosts, per_host)
        ranks = [rank for rank, host in enumerate(layout) if host == 0]
        cluster, length = Cluster(layout, ranks), int(size) * UNITS[unit] // 4
        sent, exchanges = cluster.sent(ranks, "allreduce", length), costs.rounds(hosts)
        if cluster.write(0, "allreduce", length).phase:
            sent += [costs.NOTE] * costs.rounds(hosts)
            exchanges += costs.allreduce_parts(hosts)
            exchanges += costs.rounds(hosts) if cyclic or per_host == 1 else 0
        microseconds = round(2 * exchanges + sum(sent) / 12_500)
        assert [len(sent), sum(sent), microseconds] == list(map(int, stated))


@pytest.mark.parametrize("hosts", [3, 7, 13, 24, 43])
def test_a_small_reduction_among_any_number_of_hosts_sends_few_partial_results(hosts):
    cluster, rounds = Cluster(in_blocks(hosts, 2), range(0, 2 * hosts, 2)), costs.rounds(hosts)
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
    sent = Cluster(hosts).sent(ranks, "allreduce", 4 * MIB, dtype, op)
    nbytes = 4 * MIB * np.dtype(dtype).itemsize
    assert sum(sent) == pytest.approx(arrays * costs.share(4) * nbytes, rel=0.01)


@pytest.mark.parametrize("name", EVEN)
def test_a_program_grows_with_the_ranks_but_not_with_their_square_or_the_array(name):
    def steps(hosts, block):
        return len(Cluster(in_blocks(hosts, 8), [0]).write(0, name, block).steps)

    assert steps(128, 4 * MIB) <= 4.5 * steps(32, 4 * MIB)
    assert steps(32, 1024 * MIB) <= 1.1 * steps(32, 4 * MIB)
