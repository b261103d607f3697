"""What a ring's chores cost each rank, counted by running the real protocols on many ranks."""

import random
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

import pytest

from mpicoll.transport import census, processes
from mpicoll.transport.census import Answer, Census
from mpicoll.transport.farewells import Farewells
from mpicoll.transport.topology import Topology


class Network:
    """Keeps the order between two ranks, and no other. Ranks that are `away` hear nothing."""

    def __init__(self, seed=0):
        self.chance = random.Random(seed)
        self.queues = {}
        self.sent, self.received = Counter(), Counter()
        self.away = set()

    def post(self, sender, rank, *notice):
        self.sent[sender] += 1
        self.queues.setdefault((sender, rank), deque()).append(notice)

    def deliver(self, hear):
        while ready := [pair for pair in self.queues if pair[1] not in self.away]:
            for sender, rank in self.chance.sample(ready, -(-len(ready) // 2)):
                notice = self.queues[sender, rank].popleft()
                if not self.queues[sender, rank]:
                    del self.queues[sender, rank]
                self.received[rank] += 1
                hear(rank, sender, *notice)

    @property
    def most(self):
        return max((*self.sent.values(), *self.received.values()))


class Leaving(Network):
    def __init__(self, size, radix=None, seed=0):
        super().__init__(seed)
        tree = Topology.of(size, radix)
        self.ranks = [Farewells(rank, tree, partial(self.post, rank)) for rank in range(size)]

    def settle(self):
        def hear(rank, sender, kind, *content):
            assert not self.ranks[rank].are_complete, "a notice came to a port that was given back"
            self.ranks[rank].hear(sender, kind, *content)
            self.ranks[rank].heard += Farewells.counts(kind)

        self.deliver(hear)


@pytest.mark.parametrize("radix", [2, 4, 8, 16])
def test_the_tree_spans_all_ranks_in_aligned_blocks(radix):
    for size in range(3, 70):
        tree = Topology.of(size, radix)

        def subtree(rank, tree=tree):
            return [rank, *(each for child in tree.children(rank) for each in subtree(child))]

        assert subtree(0) == list(range(size))
        for rank in range(size):
            assert all(tree.parent(child) == rank for child in tree.children(rank))
            assert all(rank in tree.neighbours(other) for other in tree.neighbours(rank))


@pytest.mark.parametrize(("size", "most"), [(16, 15), (64, 20), (999, 32), (4096, 40)])
def test_closing_takes_each_rank_a_logarithmic_number_of_messages(size, most):
    ring = Leaving(size)
    for rank in ring.ranks:
        rank.say(0, {}, False, None)
    ring.settle()
    assert all(rank.are_complete for rank in ring.ranks)
    assert ring.most <= most


@pytest.mark.parametrize("seed", range(30))
def test_a_port_is_given_back_only_after_its_last_notice(seed):
    chance = random.Random(seed)
    size = chance.randrange(3, 40)
    ring = Leaving(size, chance.choice([2, 4, 8]), seed)
    counts = {rank: {chance.randrange(size): 1 + rank} for rank in range(size)}
    for rank in chance.sample(range(size), size):
        counts[rank].pop(rank, None)
        ring.ranks[rank].watch(chance.randrange(size))
        if chance.random() < 0.3:
            ring.ranks[rank].say(7, counts[rank], True, None)
        assert not any(each.are_complete for each in ring.ranks)
        ring.ranks[rank].say(7, counts[rank], False, None)
        if chance.random() < 0.5:
            ring.settle()
    ring.settle()
    assert all(rank.are_complete for rank in ring.ranks)
    for sender, sent in counts.items():
        for rank, count in sent.items():
            assert ring.ranks[rank].left[sender] == (7, count, False, None)


def test_a_distant_rank_learns_of_a_farewell_from_any_neighbour():
    ring, leaver, watcher = Leaving(256), 100, 3
    ring.ranks[leaver].say(5, {}, False, "KeyError")
    ring.away = {leaver, *Topology.of(256).neighbours(leaver)[1:]}
    ring.settle()
    assert leaver not in ring.ranks[watcher].left
    ring.ranks[watcher].watch(leaver)
    ring.settle()
    assert ring.ranks[watcher].left[leaver] == (5, 0, False, "KeyError")


def test_processes_that_end_tell_only_the_ranks_that_stay():
    ring, stayer = Leaving(512), 77
    ending = [each for rank, each in enumerate(ring.ranks) if rank != stayer]
    for rank in ending:
        rank.say(0, {}, False, None)
    for is_last in [False] * 20 + [True]:
        ring.settle()
        for rank in ending:
            rank.spread(is_last)
    ring.settle()
    assert len(ring.ranks[stayer].left) == 511
    assert max(ring.sent.values()) < 128


@pytest.mark.parametrize("size", [64, 1024, 8192])
def test_a_census_names_the_silent_with_few_messages_for_each_rank(size, monkeypatch):
    clock, network = SimpleNamespace(now=0.0), Network()
    monkeypatch.setattr(census, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def tell(sender, ranks, *notice):
        for rank in ranks:
            network.post(sender, rank, *notice)

    def hear(rank, sender, kind, *content):
        ranks[rank].hear(sender, kind, content, lambda _: Answer(rank, "barrier", True))

    ranks = [Census(rank, Topology.of(size).radix, partial(tell, rank)) for rank in range(size)]
    network.away = {1, 2, size // 2, size - 1}  # The first two would have led groups.
    inquiry = ranks[0].ask(range(1, size), 60.0)
    while not inquiry.is_over:
        network.deliver(hear)
        clock.now += 0.05
        for rank in ranks:
            rank.advance()
    assert set(range(1, size)) - inquiry.answers.keys() == network.away
    assert all(answer.calls == rank for rank, answer in inquiry.answers.items())
    # Two from each of 8 groups, and as many again for each silent leader.
    assert network.most <= 2 * 8 * 3 and clock.now < 3


@pytest.mark.parametrize(
    ("membership", "files", "room"),
    [
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/outside/the/container", {"cpu.max": "350000 100000"}, 3),
        (
            "4:memory:/other\n2:cpu,cpuacct:/job\n0::/",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "5000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "1000",
            },
            5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_cgroups_quota_counts_as_cores(tmp_path, monkeypatch, membership, files, room):
    for name, text in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(processes, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(processes, "_OWN_CGROUPS", tmp_path / "own")
    rank = processes.Process(1, None, "", 0, frozenset(range(8)), tuple(processes._quotas()), False)
    assert [n for n in range(1, 10) if not processes.are_crowded([rank] * n)][-1] == room
