"""Making, using and closing rings."""

import numpy as np
import pytest

import mpicoll
from tests.ranks.checks import check

two_ranks = pytest.mark.mpi(min_size=2)


def assert_members(ring, parent, members):
    assert (ring.size, ring.rank) == (len(members), members.index(parent.rank))
    assert ring.allgather(parent.rank).tolist() == members
    assert ring.allgather(ring.ring_id).tolist() == [ring.ring_id] * ring.size
    assert mpicoll.get_comm(ring.ring_id) is ring
    assert ring.ring_id not in (0, parent.ring_id)
    check(ring, "allreduce")
    check(ring, "broadcast", root=1)
    check(ring, "sendrecv")


def test_ring_0_is_the_world(world):
    from mpi4py import MPI

    assert (world.rank, world.size, world.ring_id) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, 0)
    here = [rank for rank in range(world.size) if world.hosts[rank] == world.hosts[world.rank]]
    assert (world.local_rank, world.local_size) == (here.index(world.rank), len(here))
    assert mpicoll.get_comm() is world


def test_init_counts_its_callers(world):
    with mpicoll.init() as again, mpicoll.init(timeout=world.timeout) as third:
        assert again is third is world
    assert world.allreduce(1) == world.size


@pytest.mark.parametrize("setting", [{"backend": "reference"}, {"timeout": 7}, {"fallback": False}])
def test_init_with_other_settings_points_to_dup(world, setting):
    with pytest.raises(ValueError, match="dup"):
        mpicoll.init(**setting)


def test_split_by_color_then_key(comm):
    with comm.split(comm.rank % 2, key=-comm.rank) as ring:
        assert_members(ring, comm, list(range(comm.rank % 2, comm.size, 2))[::-1])


@pytest.mark.parametrize("as_in_mpi", [False, True])
def test_split_without_a_color(comm, as_in_mpi):
    from mpi4py import MPI

    ring = comm.split(-5 if comm.rank else MPI.UNDEFINED if as_in_mpi else None)
    if comm.rank == 0:
        assert ring is None
    else:
        with ring:
            assert_members(ring, comm, list(range(1, comm.size)))


@two_ranks
def test_only_the_members_make_a_subgroup(comm):
    members = [comm.size - 1, 0]
    if comm.rank in members:
        with comm.subgroup(iter(members)) as ring:
            assert_members(ring, comm, members)
    elif comm.rank == 1:
        assert comm.subgroup(members) is None


@pytest.mark.mpi(min_size=3)
def test_subgroups_that_overlap(comm):
    pairs = [[rank, (rank + 1) % comm.size] for rank in range(comm.size)]
    rings = [(pair, ring) for pair in pairs if (ring := comm.subgroup(pair))]
    assert len({ring.ring_id for _, ring in rings}) == 2
    for pair, ring in rings:
        with ring:
            assert ring.allgather(comm.rank).tolist() == pair


def test_bad_members_and_colors(comm):
    with pytest.raises(ValueError, match="twice"):
        comm.subgroup([0, 0])
    with pytest.raises(ValueError, match="not a rank"):
        comm.subgroup([0, comm.size])
    with pytest.raises(TypeError if comm.rank == 0 else mpicoll.PeerError, match="color"):
        comm.split("red" if comm.rank == 0 else 1)


@pytest.mark.mpi(min_size=2)
def test_members_must_list_a_subgroup_alike(comm):
    ranks = list(range(comm.size))
    with pytest.raises(mpicoll.MismatchError, match="differ in ranks") as caught:
        comm.subgroup(ranks if comm.rank else ranks[::-1])
    assert f"rank 0 on {comm.hosts[0]}: {ranks[::-1]}" in str(caught.value)
    assert str(ranks) in str(caught.value)
    comm.subgroup(ranks).close()


def test_a_ring_inherits_its_parents_settings(comm):
    with comm.dup(timeout=77) as parent:
        assert parent.timeout == 77 != comm.timeout
        parent.timeout = None
        for child in (parent.dup(), parent.split(0), parent.subgroup(range(comm.size))):
            with child:
                assert (child.timeout, child.backend) == (None, comm.backend)
        with pytest.raises(ValueError, match="positive"):
            parent.timeout = 0


def test_close_is_idempotent_and_leaves_children_working(comm):
    parent = comm.dup()
    check(parent, "allreduce")
    with parent.dup() as child:
        parent.close()
        parent.close()
        check(child, "allreduce")
    x = np.ones(67, np.float32)
    for call in (lambda: parent.allreduce(x, out=x.copy()), parent.barrier, parent.dup):
        with pytest.raises(mpicoll.MpicollError, match="closed"):
            call()
    with pytest.raises(ValueError, match="unknown ring_id"):
        mpicoll.get_comm(parent.ring_id)


def test_a_chosen_ring_id(comm):
    with comm.dup(ring_id=4321) as ring:
        assert mpicoll.get_comm(4321) is ring
        with pytest.raises(ValueError, match="in use"):
            comm.dup(ring_id=4321)


def test_an_unknown_backend_lists_the_known(comm):
    with pytest.raises(ValueError, match=r"unknown backend 'nope'.*reference"):
        comm.dup(backend="nope")


@two_ranks
def test_ranks_must_ask_for_one_backend(comm):
    with pytest.raises(mpicoll.MismatchError, match="backend"):
        comm.dup(backend="reference" if comm.rank else "auto")
    assert comm.allreduce(1) == comm.size


def test_a_ring_from_an_mpi4py_communicator(comm):
    from mpi4py import MPI

    own = MPI.COMM_WORLD.Split(comm.rank % 2, -comm.rank)
    with mpicoll.init(own, backend=comm.backend) as ring:
        own.Free()
        assert_members(ring, comm, list(range(comm.rank % 2, comm.size, 2))[::-1])


def test_mpi4py_calls_mix_with_the_rings_own(comm):
    from mpi4py import MPI

    with comm.split(0, key=-comm.rank) as ring:
        own = ring.to_mpi4py()
        assert own.allgather(comm.rank) == list(range(comm.size))[::-1]
        for mpi in (own, MPI.COMM_WORLD):
            inbox = np.zeros(1)
            anything = mpi.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
            check(ring, "allreduce")
            check(ring, "send")
            mpi.Send(np.array([2.5]), (mpi.rank + 1) % mpi.size)
            anything.Wait()
            assert inbox == 2.5
        own.Free()
