"""torch.distributed's calls on the mpicoll backend."""

import threading
import time
from datetime import timedelta

import numpy as np
import pytest

import mpicoll
from tests.ranks.torch_groups import default_group  # noqa: F401

torch = pytest.importorskip("torch")
dist = torch.distributed

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore::FutureWarning")]


def of(rank, shape=(4, 3), dtype=torch.float32):
    values = torch.arange(torch.Size(shape).numel()).reshape(shape)
    return ((values * (rank + 1) + rank) % 23).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(params=["plain", "async", "strided", "async strided"])
def style(request, world):
    """How calls are made, and how the odd ranks lay their tensors out."""

    class Style:
        def call(self, function, *args, **kwargs):
            if "async" in request.param:
                assert function(*args, **kwargs, async_op=True).wait() is not False
            else:
                assert function(*args, **kwargs) is None

        def lay(self, tensor):
            if "strided" not in request.param or world.rank % 2 == 0:
                return tensor.clone()
            wide = tensor.new_zeros((*reversed(tensor.shape), 2))[..., 0]
            return wide.permute(*reversed(range(tensor.dim()))).copy_(tensor)

        def blank(self, *shape, dtype=torch.float32):
            return self.lay(torch.zeros(shape, dtype=dtype))

    return Style()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
def test_single_tensor_collectives(world, style, dtype):
    rank, size = world.rank, world.size
    xs = [of(peer, (2 * size, 3), dtype) for peer in range(size)]
    for _ in range(3):
        style.call(dist.all_reduce, x := style.lay(xs[rank]))
        same(x, sum(xs))
        style.call(dist.reduce, x := style.lay(xs[rank]), size - 1)
        same(x, sum(xs) if rank == size - 1 else xs[rank])
        style.call(dist.broadcast, x := style.lay(xs[rank]), size - 1)
        same(x, xs[-1])
        for expected in (torch.cat(xs), torch.stack(xs)):
            out = style.blank(*expected.shape, dtype=dtype)
            style.call(dist.all_gather_single, out, style.lay(xs[rank]))
            same(out, expected)
        out = style.blank(2, 3, dtype=dtype)
        style.call(dist.reduce_scatter_single, out, style.lay(xs[rank]))
        same(out, sum(xs).chunk(size)[rank])
        out = style.blank(2 * size, 3, dtype=dtype)
        style.call(dist.all_to_all_single, out, style.lay(xs[rank]))
        same(out, torch.cat([x.chunk(size)[rank] for x in xs]))
        style.call(dist.barrier)


@pytest.mark.parametrize("rows", [lambda r: 2, lambda r: 6000, lambda r: 2 * r])
def test_list_collectives(world, style, rows):
    rank, ranks = world.rank, range(world.size)

    def block(sender, receiver):
        return of(sender + 5 * receiver, (rows(receiver), 3))

    outs = [style.blank(rows(peer), 3) for peer in ranks]
    style.call(dist.all_gather, outs, style.lay(block(0, rank)))
    same(outs, [block(0, peer) for peer in ranks])
    mine = [style.lay(block(rank, peer)) for peer in ranks]
    style.call(dist.reduce_scatter, out := style.blank(rows(rank), 3), mine)
    same(out, sum(block(peer, rank) for peer in ranks))
    outs = [style.blank(rows(rank), 3) for _ in ranks]
    style.call(dist.all_to_all, outs, mine)
    same(outs, [block(peer, rank) for peer in ranks])
    out, splits = style.blank(rows(rank) * world.size, 3), [rows(peer) for peer in ranks]
    x = style.lay(torch.cat(mine))
    style.call(dist.all_to_all_single, out, x, [rows(rank)] * world.size, splits)
    same(out, torch.cat(outs))

    root = world.size - 1
    outs = [style.blank(rows(root), 3) for _ in ranks] if rank == root else None
    style.call(dist.gather, mine[root], outs, root)
    same(outs, [block(peer, root) for peer in ranks] if rank == root else None)
    style.call(dist.scatter, out := style.blank(rows(root), 3), outs, root)
    same(out, block(rank, root))


def test_list_collectives_whose_input_is_also_an_output(world):
    rank, ranks, shape = world.rank, range(world.size), (20000,)
    outs = [of(rank, shape) for _ in ranks]
    dist.all_gather(outs, outs[0])
    same(outs, [of(peer, shape) for peer in ranks])
    xs = [of(rank + peer, shape) for peer in ranks]
    dist.reduce_scatter(xs[-1], xs)
    same(xs[-1], sum(of(peer + rank, shape) for peer in ranks))


def test_coalesced_collectives(world, style):
    rank, ranks = world.rank, range(world.size)
    shapes = [(world.size, 2), (2 * world.size, 5)]
    xs = [style.lay(of(rank, shape)) for shape in shapes]
    lists = [[style.blank(*shape) for shape in shapes] for _ in ranks]
    style.call(dist.all_gather_coalesced, lists, xs)
    same(lists, [[of(peer, shape) for shape in shapes] for peer in ranks])
    outs = [style.blank(rows // world.size, columns) for rows, columns in shapes]
    with dist._coalescing_manager():
        for out, x in zip(outs, xs, strict=True):
            dist.reduce_scatter_single(out, x)
    style.call(dist.all_reduce_coalesced, xs)
    same(xs, [sum(of(peer, shape) for peer in ranks) for shape in shapes])
    same(outs, [x.chunk(world.size)[rank] for x in xs])


def test_reductions(world):
    Op = dist.ReduceOp
    xs = torch.stack([of(peer, dtype=torch.int64) for peer in range(world.size)])
    expected = {Op.PRODUCT: xs.prod(0), Op.MAX: xs.amax(0), Op.MIN: xs.amin(0)}
    for op, name in {Op.BAND: "and", Op.BOR: "or", Op.BXOR: "xor"}.items():
        expected[op] = torch.tensor(getattr(np, f"bitwise_{name}").reduce(xs.numpy()))
    for op, result in expected.items():
        dist.all_reduce(x := xs[world.rank].clone(), op)
        same(x, result)
    for dtype in (torch.float32, torch.bfloat16):
        scaled = [
            (Op.AVG, xs.sum(0) / world.size),
            (dist._make_nccl_premul_sum(0.25), xs.sum(0) / 4),
            (dist._make_nccl_premul_sum(torch.tensor([2.0])), xs.sum(0) * 2),
        ]
        for op, result in scaled:
            dist.all_reduce(x := xs[world.rank].to(dtype), op)
            same(x, result.to(dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_the_average_of_integers_is_rounded_toward_zero(world, style, dtype):
    AVG, rank, size, limits = dist.ReduceOp.AVG, world.rank, world.size, torch.iinfo(dtype)
    low, high = max(limits.min, -(2**60)), min(limits.max, 2**60)
    rows = [[high - r * r, low + r * r, (r == 0) * max(low, -4), r * r] * size for r in range(size)]
    sums = [sum(column) for column in zip(*rows, strict=True)]
    mean = torch.tensor([s // size if s > 0 else -(-s // size) for s in sums], dtype=dtype)
    mine = torch.tensor(rows[rank], dtype=dtype)
    style.call(dist.all_reduce, x := style.lay(mine), AVG)
    same(x, mean)
    style.call(dist.reduce, x := style.lay(mine), 1, AVG)
    same(x, mean if rank == 1 else mine)
    style.call(dist.all_reduce_coalesced, xs := [style.lay(mine), mine[0].clone()], AVG)
    same(xs, [mean, mean[0]])
    style.call(dist.reduce_scatter_single, out := style.blank(4, dtype=dtype), mine, AVG)
    same(out, mean[:4])
    style.call(dist.reduce_scatter, out := style.blank(4, dtype=dtype), list(mine.split(4)), AVG)
    same(out, mean[:4])


def test_calls_appear_in_the_profiler(world):
    x, y, after = torch.ones(world.size), torch.ones(world.size), (world.rank + 1) % world.size
    with torch.profiler.profile() as profile:
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        dist.broadcast(x, 0)
        dist.all_gather_single(x, y[:1])
        dist.reduce_scatter_single(x[:1], y)
        dist.all_to_all_single(x, y)
        for work in (dist.irecv(x), dist.isend(y, after)):
            work.wait()
        dist.barrier()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    ours = [event for event in events if event.name.startswith("mpicoll:")]
    assert [event.name.removeprefix("mpicoll:") for event in ours] == [
        *("all_reduce", "all_reduce", "wait", "broadcast", "all_gather_single"),
        *("reduce_scatter_single", "all_to_all_single", "recv", "send", "wait", "wait", "barrier"),
    ]


def test_a_saved_tensor_may_be_reduced_in_place_as_with_gloo(world):
    y = (x := torch.zeros(2, requires_grad=True)).exp()
    dist.all_reduce(y, dist.ReduceOp.MAX)
    y.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_tensors_in_a_graph_and_in_inference_mode(world):
    total = sum(of(peer) for peer in range(world.size))
    dist.all_reduce(x := of(world.rank).requires_grad_() * 1)
    same(x, total)
    with torch.inference_mode():
        for x in (of(world.rank), of(world.rank).to_sparse()):
            dist.all_reduce(x, async_op=True).wait()
            same(x.to_dense(), total)


def test_the_groups_own_short_forms(world, default_group):  # noqa: F811
    default_group.allreduce(x := of(world.rank), dist.ReduceOp.MAX).wait()
    same(x, torch.stack([of(peer) for peer in range(world.size)]).amax(0))
    default_group.broadcast(x := of(world.rank), root=world.size - 1).wait()
    same(x, of(world.size - 1))
    default_group.barrier().wait()
    default_group.monitored_barrier(timedelta(seconds=50))
    dist.monitored_barrier()
    dist.monitored_barrier(default_group, timedelta(seconds=50), wait_all_ranks=True)
    assert default_group.comm.timeout == 100


@pytest.mark.parametrize("shape", [(4, 3), (700, 300)])
def test_point_to_point(world, style, shape):
    rank, after, before = world.rank, (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for _ in range(3):
        outs = [style.blank(*shape) for _ in range(3)]
        receives = [dist.irecv(outs[0], before, tag=7), dist.irecv(outs[1], before)]
        sends = [dist.isend(style.lay(of(rank + i, shape)), after) for i in (1, 2)]
        dist.send(style.lay(of(rank, shape)), after, tag=7)
        assert dist.recv(outs[2]) == before
        for work in receives + sends:
            work.wait()
        same(outs, [of(before + i, shape) for i in range(3)])
        dist.barrier()
        operations = [
            dist.P2POp(dist.irecv, outs[0], after),
            dist.P2POp(dist.isend, outs[1], before),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        same(outs[0], of(rank + 1, shape))
        dist.barrier()


def test_objects(world):
    rank, ranks = world.rank, range(world.size)
    dist.all_gather_object(everyone := [None] * world.size, {"rank": "x" * rank})
    assert everyone == [{"rank": "x" * peer} for peer in ranks]
    dist.broadcast_object_list(items := [rank, {rank}], src=1)
    assert items == [1, {1}]
    dist.gather_object(rank, gathered := None if rank else [None] * world.size)
    assert gathered == (None if rank else list(ranks))
    dist.scatter_object_list(mine := [None], None if rank else everyone)
    assert mine == [everyone[rank]]
    if rank == 0:
        dist.send_object_list(["a", 2], 1)
    if rank == 1:
        assert dist.recv_object_list(items, 0) == 0
        assert items == ["a", 2]


def test_subgroups(world):
    for ranks, options in [
        ([0, 2], {}),
        ([2, 1], {"sort_ranks": False}),
        ([1], {"timeout": timedelta(seconds=7)}),
        ([0, 1, 2], {"use_local_synchronization": True}),
    ]:
        group = dist.new_group(ranks, **options)
        if world.rank in ranks:
            dist.all_gather_single(out := torch.empty(4 * len(ranks), 3), of(world.rank), group)
            same(out, torch.cat([of(peer) for peer in ranks]))
            assert group.comm.timeout == (7 if "timeout" in options else world.timeout)
            dist.destroy_process_group(group)
            with pytest.raises(ValueError, match="unknown ring_id"):
                mpicoll.get_comm(group.comm.ring_id)


def test_an_asynchronous_call_does_not_wait_and_finishes_unattended(world):
    x, finished = of(world.rank), threading.Event()
    if world.rank:
        world.barrier()
    work = dist.all_reduce(x, async_op=True)
    if world.rank == 0:
        assert not work.is_completed()
        with pytest.raises(mpicoll.CollectiveTimeoutError):
            work.wait(timedelta(milliseconds=1))
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    doubled.add_done_callback(lambda _: finished.set())
    if world.rank == 0:
        world.barrier()
    assert finished.wait(60)
    same(doubled.value(), 2 * sum(of(peer) for peer in range(world.size)))
    assert work.is_completed() and work.is_success() and work.result()[0] is x


def test_ranks_that_disagree_are_told(world):
    x = torch.ones(2 + world.rank)
    with pytest.raises(mpicoll.MismatchError, match=r"float32 \(3,\)"):
        dist.all_reduce(x)
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError, match="the ranks made different calls"):
        work.get_future().wait()
    assert isinstance(work.exception(), mpicoll.MismatchError) and not work.is_success()
    assert x.tolist() == [1] * len(x)
    with pytest.raises(mpicoll.MismatchError, match=r"expected \[2, 0, 1\]"):
        dist.all_to_all_single(torch.empty(3), torch.ones(3), [2, 0, 1], [1, 1, 1])
    dist.barrier()


def test_one_ranks_bad_argument_reaches_the_others(world):
    x, three = torch.ones(2), torch.ones(3)
    mistakes = {
        "not defined for bool": lambda: dist.all_reduce(x.bool(), dist.ReduceOp.AVG),
        "expanded": lambda: dist.all_reduce(x[:1].expand(2)),
        "meta device": lambda: dist.all_reduce(x.to("meta")),
        "has 2 items, but needs 3": lambda: dist.all_gather([x, x], x),
        "has 3 elements": lambda: dist.all_gather_single(three, x, async_op=True),
        "for each of 3 ranks": lambda: dist.reduce_scatter_single(x, three, async_op=True),
        "add up to the input's 3": lambda: dist.all_to_all_single(three, three, None, [1, 1, 2]),
        "can only be summed": lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(
            mpicoll.PeerError if world.rank else (TypeError, ValueError), match=cause
        ):
            dist.all_reduce(x) if world.rank else mistake()


def test_the_store_is_shared(world, default_group):  # noqa: F811
    store = default_group.get_group_store()
    tickets = world.allgather_object(store.add("count", 1))
    assert sorted(tickets) == list(range(1, world.size + 1))
    time.sleep(0.01 * world.rank)
    store.set(f"from {world.rank}", bytes([255, world.rank]))
    assert [store.get(f"from {r}")[1] for r in range(world.size)] == list(range(world.size))
    winners = world.allgather_object(store.compare_set("first", "", str(world.rank)))
    assert len(set(winners)) == 1
    assert not store.check(["absent"])
    with pytest.raises(RuntimeError, match="timeout"):
        store.wait(["absent"], timedelta(milliseconds=10))
    world.barrier()


def test_the_stores_other_methods(world, default_group):  # noqa: F811
    store, mine = default_group.get_group_store(), f"own {world.rank}"
    before = world.allreduce(store.num_keys(), "max")
    assert store.has_extended_api()
    store.multi_set([mine, f"{mine} too"], ["a", "b"])
    store.append(mine, "c")
    store.clone().append(mine, "d")
    store.barrier("all are set", world.size)
    assert store.multi_get(["own 1", "own 0 too"]) == [b"acd", b"b"]
    world.barrier()
    full = world.allreduce(store.num_keys(), "max")
    assert full >= before + 2 * world.size
    assert store.delete_key(mine) and not store.delete_key(mine) and not store.check([mine])
    world.barrier()
    assert store.num_keys() == full - world.size

    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    assert any(key.endswith("own 1 too") for key in store.list_keys())
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop(mine, block=False)
    world.barrier()
    for item in ("", str(world.rank)):
        store.queue_push(f"own {(world.rank + 1) % world.size}", item)
    assert [store.queue_pop(mine) for _ in "12"] == [b"", b"%d" % ((world.rank - 1) % world.size)]
    assert store.queue_len(mine) == 0
    store.set(mine, "not a number")
    with pytest.raises(ValueError):
        store.add(mine, 1)
    world.barrier()


def test_a_gloo_group_can_be_made_beside_it(world, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(x := of(world.rank), group=gloo)
    same(x, sum(of(peer) for peer in range(world.size)))
    dist.monitored_barrier(gloo)
    dist.destroy_process_group(gloo)
