"""The stress test's own expectations hold however far one rank runs ahead."""

import time

import pytest

from mpicoll.commands.stress import episodes


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("episode", episodes.EPISODES, ids=lambda episode: episode.__name__)
def test_each_episode_finds_what_it_expects(comm, episode):
    for step in 0, 1, 77, 2998:
        found, expected = episode(comm, step)
        assert found == expected


@pytest.mark.ranks(3)
def test_a_quick_ranks_next_episode_is_not_taken_for_this_one(comm):
    # Rank 1 is in the second episode before rank 2, whom rank 0 waits for, is done with the first.
    class Lagging:
        def __getattr__(self, name):
            return getattr(comm, name)

        def send_object(self, *arguments, **options):
            if comm.rank == 2:
                time.sleep(0.1)
            comm.send_object(*arguments, **options)

    outcomes = [episodes.tags_out_of_order(Lagging(), 1), episodes.first_come_first_served(comm, 2)]
    for found, expected in outcomes:
        assert found == expected
