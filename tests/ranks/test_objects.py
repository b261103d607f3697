"""The calls that move pickled objects."""

import pytest

import mpicoll

LENGTHS = [0, 0, 0, 0, 1, 0, 150, 5_000, 300_000, 2]


def thing(rank, length):
    return {"rank": rank, "text": "é" * (length * (rank + 1)), "nothing": None}


def test_collectives_of_objects(comm):
    for i, length in enumerate(LENGTHS):
        things, root = [thing(rank, length) for rank in range(comm.size)], i // 4 % comm.size
        mine, is_root = things[comm.rank], comm.rank == root
        assert comm.broadcast_object(mine if is_root else None, root=root) == things[root]
        assert comm.allgather_object(mine) == things
        assert comm.gather_object(mine, root=root) == (things if is_root else None)
        assert comm.scatter_object(things if is_root else None, root=root) == mine


def test_objects_across_chunks(small_chunk_comm):
    comm = small_chunk_comm
    things = [thing(rank, 700) for rank in range(comm.size)]
    assert comm.allgather_object(things[comm.rank]) == things
    assert comm.broadcast_object(things[comm.rank]) == things[0]
    assert comm.scatter_object(things) == things[comm.rank]


def test_a_broadcast_of_about_one_block(comm):
    for length in range(4060, 4100):
        text = f"{length:_>{length}}"
        assert comm.broadcast_object(text if comm.rank == 0 else None) == text


def test_none_is_an_object_too(comm):
    assert comm.broadcast_object(None if comm.rank == 0 else "ignored") is None
    assert comm.allgather_object(None) == [None] * comm.size


def test_messages_of_objects(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for tag, length in enumerate(LENGTHS):
        comm.send_object(thing(comm.rank, length), after, tag=tag)
    for tag, length in reversed(list(enumerate(LENGTHS))):
        assert comm.recv_object(before, tag=tag) == thing(before, length)


@pytest.mark.parametrize(
    ("kind", "text", "call"),
    [
        (TypeError, "cannot be pickled", lambda c: c.broadcast_object(lambda: 0)),
        (TypeError, "cannot be pickled", lambda c: c.gather_object(c if c.rank == 0 else 1)),
        (ValueError, "got 9 objects", lambda c: c.scatter_object([0] * 9)),
        (TypeError, "needs a list", lambda c: c.scatter_object(None)),
    ],
    ids=["broadcast", "gather", "length", "no list"],
)
def test_a_bad_object_on_rank_0(comm, kind, text, call):
    with pytest.raises(kind if comm.rank == 0 else mpicoll.PeerError, match=text):
        call(comm)
    assert comm.allgather_object(comm.rank) == list(range(comm.size))
