"""send_v2, recv_v2, partial_send and partial_recv, round a ring."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mpicoll import MismatchError, ops
from tests.operator_cases import data


@pytest.fixture(params=[True, False], ids=["blocking", "queued"])
def link(comm, request):
    """The operators, sending to the next rank and receiving from the one before."""
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    def call(operator, peer, *inputs, **attrs):
        result = operator(*inputs, peer, comm.ring_id, use_calc_stream=request.param, **attrs)
        return result if request.param else result.wait()

    return SimpleNamespace(
        send=partial(call, ops.send_v2, after),
        recv=partial(call, ops.recv_v2, before),
        send_part=partial(call, ops.partial_send, after),
        recv_part=partial(call, ops.partial_recv, before),
        mine=partial(data, rank=comm.rank),
        theirs=partial(data, rank=before),
    )


def test_arrays_arrive_however_much_is_said_of_them(link):
    numbers = {"float16": 4, "float32": 5, "float64": 6, "int32": 2, "int64": 3, "int8": 21}
    for dtype, number in numbers.items():
        for shape in [(2, 3), (), (0, 3)]:
            for attrs in [
                {},
                {"out_shape": list(shape)},
                {"out_shape": [-1] * len(shape), "dtype": number},
                {"out_shape": np.array(shape), "dtype": dtype},
                {"out_shape": [9], "dtype": np.dtype(dtype), "dynamic_shape": True},
                {"out_shape": shape, "out": np.zeros(shape, dtype, order="F")},
            ]:
                assert link.send(link.mine(shape, dtype)) is None
                assert_array_equal(link.recv(**attrs), link.theirs(shape, dtype), strict=True)


def test_a_list_is_one_message_an_item(link):
    kinds = [((2,), "int32"), ((3, 1), "float64")]
    with pytest.raises(TypeError, match=r"send_v2: x\[1\]"):
        link.send([link.mine((5,), "int8"), "text"])
    link.send([link.mine(*kind) for kind in kinds * 2])
    filled = link.recv(out=[np.zeros(*kind) for kind in kinds])
    for result, kind in zip([*filled, link.recv(), link.recv()], kinds * 2, strict=True):
        assert_array_equal(result, link.theirs(*kind), strict=True)


def test_an_unexpected_message_is_refused_and_kept(link):
    link.send(link.mine((2, 3), "float32"))
    for attrs in [
        {"out_shape": [3, 2]},
        {"out_shape": [-1]},
        {"dtype": "int32"},
        {"out_shape": [2, 3], "dtype": 6},
    ]:
        with pytest.raises(MismatchError, match=r"is float32 \(2, 3\); expected"):
            link.recv(**attrs)
    assert_array_equal(link.recv(out_shape=[2, -1]), link.theirs((2, 3), "float32"))


def test_a_chunk_arrives_among_zeros(link):
    for dtype in ["float16", "float32", "float64", "int32", "int64"]:
        for id, said in enumerate([dtype, None, None]):
            link.send_part(np.asfortranarray(link.mine((2, 6), dtype)), num=3, id=id)
            expected = link.theirs((2, 6), dtype)
            expected.ravel()[np.arange(12) // 4 != id] = 0
            result = link.recv_part(out_shape=[2, 6], dtype=said, num=3, id=id)
            assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_a_chunk_leaves_the_rest_of_out_alone(link, order):
    shape = (5, 3, 4)
    for num in (1, 2, 3, 4, 30):
        out, expected = np.full(shape, 7, order=order), np.full(shape, 7)
        for id in (num // 2, num - 1):
            link.send_part(link.mine(shape, "int64"), num=num, id=id)
            assert link.recv_part(out=out, num=num, id=id) is out
            expected.reshape(num, -1)[id] = link.theirs((num, 60 // num), "int64")[id]
            assert_array_equal(out, expected)


def test_a_chunk_of_another_length_is_refused_and_kept(link):
    link.send_part(link.mine((12,), "int32"), num=3)
    for attrs in [{"out_shape": [12]}, {"out": np.zeros(12, "int32")}]:
        with pytest.raises(MismatchError, match=r"int32 \(4,\)"):
            link.recv_part(num=2, **attrs)
    assert_array_equal(link.recv(), link.theirs((12,), "int32")[:4])


def test_a_chunk_beyond_32_bit_offsets(world):
    if world.rank == 0:
        num = 2049
        x = np.zeros(num << 20, np.uint8)  # Only the pages that are touched take memory.
        x[-5:] = [1, 2, 3, 4, 5]
        ops.partial_send(x, num=num, id=num - 1)
        result = ops.partial_recv(out_shape=x.shape, num=num, id=num - 1)
        assert_array_equal(result[-(1 << 20) - 8 :], x[-(1 << 20) - 8 :])


def test_empty_and_0d_arrays_have_chunks(comm, link):
    for shape, num in [((0, 3), 4), ((), 1)] * 2:
        for attrs in [{"out_shape": shape}, {"out": np.ones(shape)}]:
            link.send_part(link.mine(shape, "float64"), num=num, id=num - 1)
            result = link.recv_part(num=num, id=num - 1, **attrs)
            assert_array_equal(result, link.theirs(shape, "float64"), strict=True)
    assert ops.partial_allgather(np.ones((0, 3)), comm.ring_id).shape == (0, 3)


def test_ascends_sr_tag_pairs_a_send_with_its_receive(link):
    first, second = link.mine((2, 3), "int32"), link.mine((4,), "float32")
    link.send(first, tag="layer_0", srTag=5)
    link.send([second, second], srTag=np.int64(6))
    outs = link.recv(out=[np.zeros(4, "f4"), np.zeros(4, "f4")], tag="another name", srTag=6)
    assert_array_equal(outs, [link.theirs((4,), "float32")] * 2)
    assert_array_equal(link.recv(out_shape=[-1, 3], srTag=5), link.theirs((2, 3), "int32"))
    with pytest.raises(TypeError, match=r"send_v2.*matched by srTag"):
        link.send(first, tag=5)
    with pytest.raises(ValueError, match=r"recv_v2.*srTag must be from 0"):
        link.recv(srTag=-1)


def test_partial_recv_follows_the_senders_dtype_and_keeps_a_misfit(link):
    for dtype in ("f4", "f4", "i4", "f8", "f8"):
        link.send_part(link.mine((2, 3), dtype=dtype), num=2, id=1)
        for wrong in ({"out_shape": [2, 4]}, {"out_shape": [2, 3], "dtype": "u1"}):
            with pytest.raises(MismatchError):
                link.recv_part(num=2, id=1, **wrong)
        found = link.recv_part(out_shape=[2, 3], num=2, id=1)
        assert found.dtype == dtype and not found[0].any()
        assert_array_equal(found[1], link.theirs((2, 3), dtype=dtype)[1])


def test_a_checked_receive_gives_the_type_of_like(link):
    torch = pytest.importorskip("torch")
    for like in (torch.zeros(1), np.zeros(1)):
        for rows, said in [(2, 2), (3, -1), (0, -1), (4, 4)]:
            link.send(link.mine((rows, 3), "float32"))
            found = link.recv(out_shape=[said, 3], dtype="float32", like=like)
            assert type(found) is type(like)
            assert_array_equal(np.asarray(found), link.theirs((rows, 3), "float32"), strict=True)
    for _ in range(2):
        link.send(1.5)
        assert type(link.recv(out_shape=[], dtype="float64")) is float


def test_a_checked_receive_takes_an_array_with_a_unit(link):
    units = pytest.importorskip("astropy.units")
    link.send(link.mine((3,), "float64") * units.m)
    found = link.recv(out_shape=[3], dtype="float64")
    assert_array_equal(found, link.theirs((3,), "float64"), strict=True)
