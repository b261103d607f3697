"""Which hosts and links `mpicoll check` measures, and which it blames."""

from itertools import combinations

import pytest

from mpicoll.commands.check.speeds import (
    HOST_ALLREDUCE,
    LINK,
    MOST_PARTNERS,
    WORLD,
    Speed,
    pairings,
)
from mpicoll.commands.check.verdicts import below, laggards


def links(hosts, slow):
    return [Speed(LINK, pair, 2, 1 if slow(pair) else 10) for pair in combinations(hosts, 2)]


@pytest.mark.parametrize("hosts", range(1, MOST_PARTNERS + 2))
def test_few_hosts_have_every_link_measured_once(hosts):
    pairs = [pair for some in pairings(hosts) for pair in some]
    assert sorted(pairs) == list(combinations(range(hosts), 2))


@pytest.mark.parametrize("hosts", [11, 64, 1001])
def test_many_hosts_take_few_rounds_with_one_partner_at_a_time(hosts):
    rounds = list(pairings(hosts))
    assert len(rounds) == MOST_PARTNERS + 1
    for pairs in rounds:
        ends = [end for pair in pairs for end in pair]
        assert len(set(ends)) == len(ends) >= hosts - 1
    assert len({pair for pairs in rounds for pair in pairs}) == len(rounds) * (hosts // 2)


def test_the_slower_of_two_hosts_is_flagged_only_past_the_factor():
    speeds = [Speed(HOST_ALLREDUCE, ("a",), 2, 10), Speed(HOST_ALLREDUCE, ("b",), 2, 3)]
    assert list(laggards(speeds, 3)) == ["allreduce on b is slow: 3 GB/s, against 10 for the rest"]
    assert list(laggards(speeds, 4)) == []


def test_hosts_with_unlike_rank_counts_are_not_compared():
    speeds = [Speed(HOST_ALLREDUCE, ("a",), 2, 10), Speed(HOST_ALLREDUCE, ("b",), 64, 1)]
    assert list(laggards(speeds, 3)) == []


@pytest.mark.parametrize("hosts", ["abc", "abcd", "abcdefg"])
def test_a_slow_link_is_told_from_a_host_whose_links_are_all_slow(hosts):
    (one,) = laggards(links(hosts, lambda pair: pair == ("a", "c")), 3)
    assert one.startswith("the link between a and c is slow")
    (every,) = laggards(links(hosts, lambda pair: "b" in pair), 3)
    assert every.startswith("every link of b is slow")


def test_a_slow_job_on_fast_hosts_points_to_its_slowest_link():
    speeds = [Speed(HOST_ALLREDUCE, ("a",), 2, 9), Speed(WORLD, (), 6, 1)]
    (problem,) = below([*speeds, *links("abc", lambda pair: pair == ("b", "c"))], 5)
    assert problem.startswith("allreduce on all 6 ranks reached 1 GB/s")
    assert problem.endswith("the slowest link joins b and c")
