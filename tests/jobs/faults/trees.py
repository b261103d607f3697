"""Farewells and stalls on 7 ranks with MPICOLL_RADIX=4, where rank 2 is no neighbour of rank 0."""

import sys
import time

import mpicoll
from mpicoll import CollectiveTimeoutError, PeerError
from mpicoll.transport.ring import listening_rings
from mpicoll.transport.waiting import Backoff
from tests.jobs.faults.ordering import only_silent, stall_reports
from tests.jobs.faults.waits import meet_outside_mpicoll, raises, say

FAR = 2


def closed_rings_give_back_their_ports(world):
    for step in range(20):
        with world.dup() as ring:
            assert ring.sendrecv(step, (ring.rank + 2) % 7, (ring.rank - 2) % 7) == step
            ring.send(-1, (ring.rank + 2) % 7)  # Never received, nor by the port's next ring.
    backoff = Backoff()
    while len(listening_rings()) > 1:
        assert backoff.waited < 60
        backoff.idle("a test")
    world.barrier()


def a_distant_rank_has_left(world):
    for wait in (lambda ring: ring.recv(FAR), lambda ring: ring.barrier()):
        with world.dup() as ring:
            assert FAR not in ring._ring.topology.neighbours(0)
            meet_outside_mpicoll()  # Or a slow rank would get the error from `dup`.
            if world.rank == FAR:
                ring.close()
            else:
                with raises(PeerError, f"rank {FAR} on", "left the ring"):
                    wait(ring)
        meet_outside_mpicoll()


def a_stall_is_reported_in_one_line(world):
    meet_outside_mpicoll()
    with stall_reports(world, 0, 3) as lines:  # The root of the tree, and the first of a group.
        world.barrier()
    assert len(lines) == (world.rank == 1), lines
    assert all("waiting for ranks 0,3 on" in line and "5 of the ring's 7" in line for line in lines)


def a_timeout_names_the_stalled_rank_on_all(world):
    with world.dup(timeout=None) as ring, only_silent(4):
        meet_outside_mpicoll()
        if world.rank != 4:
            ring.timeout = 0.5
            with raises(CollectiveTimeoutError, "waiting for rank 4 on"):
                ring.barrier()
        meet_outside_mpicoll()


if __name__ == "__main__":
    world = mpicoll.init(timeout=60)
    closed_rings_give_back_their_ports(world)
    a_stall_is_reported_in_one_line(world)
    if sys.argv[1] == "breaking":
        a_distant_rank_has_left(world)
        a_timeout_names_the_stalled_rank_on_all(world)
    elif world.rank == 0:
        time.sleep(2)  # The others are by now in MPI_Finalize, where they answer nothing.
        with raises(PeerError, "left the ring"):
            world.recv(FAR)
    say("all as expected")
