"""Gradients across ranks, against one process that holds the whole problem."""

import pytest

import mpicoll
from tests.ranks.torch_groups import default_group  # noqa: F401

torch = pytest.importorskip("torch")
F = torch.nn.functional
mt = pytest.importorskip("mpicoll.torch")

pytestmark = pytest.mark.ranks(1, 3)


def random(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def loss_of(rank, y):
    return (y.sin() * random(100 + rank, *y.shape)).sum()


def assert_matches_one_process(world, shape_of, call, serial):
    """`serial(xs, rank)` is a rank's result. Checks it, and two orders of derivative."""
    ranks = range(world.size)
    xs = [random(rank, *shape_of(rank)).requires_grad_() for rank in ranks]
    x = xs[world.rank].detach().requires_grad_()
    results = [serial(xs, rank) for rank in ranks]
    y = call(x)
    torch.testing.assert_close(y, results[world.rank])
    whole = sum(loss_of(rank, result) for rank, result in enumerate(results))
    expected = torch.autograd.grad(whole, xs, create_graph=True, materialize_grads=True)
    (grad,) = torch.autograd.grad(loss_of(world.rank, y), x, create_graph=True)
    torch.testing.assert_close(grad, expected[world.rank])
    whole = sum(loss_of(rank, each) for rank, each in enumerate(expected))
    expected = torch.autograd.grad(whole, xs, materialize_grads=True)
    torch.testing.assert_close(
        torch.autograd.grad(loss_of(world.rank, grad), x)[0], expected[world.rank]
    )


def on_last(result):
    return lambda xs, rank: result(xs) if rank == len(xs) - 1 else xs[0].new_empty(0)


def block(x, xs, rank, axis=0):
    return x.tensor_split(len(xs), axis)[rank]


def everywhere(result):
    return lambda xs, rank: result(xs)


def mean(xs):
    return sum(xs) / len(xs)


def exchanged(xs, rank):
    return torch.cat([block(x, xs, rank) for x in xs])


EVEN = {
    "allreduce": (lambda x, last: mt.allreduce(x), everywhere(sum)),
    "allreduce avg": (lambda x, last: mt.allreduce(x, "AVG"), everywhere(mean)),
    "reduce": (lambda x, last: mt.reduce(x, "avg", root=last), on_last(mean)),
    "reduce_scatter": (
        lambda x, last: mt.reduce_scatter(x, "avg", axis=-1),
        lambda xs, rank: block(mean(xs), xs, rank, 1),
    ),
    "broadcast": (lambda x, last: mt.broadcast(x, root=last), lambda xs, rank: xs[-1]),
    "allgather": (lambda x, last: mt.allgather(x, axis=1), lambda xs, rank: torch.cat(xs, 1)),
    "gather": (lambda x, last: mt.gather(x, root=last), on_last(torch.cat)),
    "scatter": (
        lambda x, last: mt.scatter(x, root=last, axis=1),
        lambda xs, rank: block(xs[-1], xs, rank, 1),
    ),
    "alltoall": (lambda x, last: mt.alltoall(x), exchanged),
    "reduce, then broadcast": (lambda x, last: mt.broadcast(mt.reduce(x)), everywhere(sum)),
    "c_allreduce": (lambda x, last: mt.ops.c_allreduce(x, 0), everywhere(sum)),
    "c_allreduce_sum": (lambda x, last: mt.ops.c_allreduce_sum(x), everywhere(sum)),
    "c_allreduce_avg": (lambda x, last: mt.ops.c_allreduce_avg(x), everywhere(mean)),
    "c_reduce_sum": (lambda x, last: mt.ops.c_reduce_sum(x, root_id=last), on_last(sum)),
    "c_broadcast": (lambda x, last: mt.ops.c_broadcast(x, last), lambda xs, rank: xs[-1]),
    "c_allgather": (lambda x, last: mt.ops.c_allgather(x), everywhere(torch.cat)),
    "c_reducescatter": (
        lambda x, last: mt.ops.c_reducescatter(x),
        lambda xs, rank: block(sum(xs), xs, rank),
    ),
    "ops.alltoall": (lambda x, last: mt.ops.alltoall(x), exchanged),
}
UNEVEN = {
    "allgatherv": (lambda x, last: mt.allgatherv(x), everywhere(torch.cat)),
    "gatherv": (lambda x, last: mt.gatherv(x, root=last), on_last(torch.cat)),
    "scatterv": (
        lambda x, last: mt.scatterv(x, root=last),
        lambda xs, rank: block(xs[-1], xs, rank),
    ),
    "alltoallv": (
        lambda x, last: mt.alltoallv(x, [len(part) for part in x.tensor_split(last + 1)]),
        exchanged,
    ),
}


@pytest.mark.parametrize("name", [*EVEN, *UNEVEN])
def test_collective(world, name):
    call, serial = (EVEN | UNEVEN)[name]
    size = world.size
    assert_matches_one_process(
        world,
        (lambda rank: (size, 2 * size))
        if name in EVEN
        else (lambda rank: ((2 + 2 * rank) % 4 + 2 * rank, 3)),
        lambda x: call(x, size - 1),
        serial,
    )


def test_scalars(world):
    for call in (mt.allgather, mt.allgatherv):
        assert_matches_one_process(world, lambda rank: (), call, everywhere(torch.stack))


def test_every_declared_gradient_is_offered():
    declared = {name for name in mpicoll.ops.OPERATORS if mpicoll.ops.gradient_of(name)}
    assert declared <= set(dir(mt.ops))


@pytest.mark.parametrize("call", [mt.broadcast, mt.ops.c_broadcast])
def test_ranks_without_an_input_join_the_backward_pass(world, call):
    x = None if world.rank else random(0, 3).requires_grad_()
    (call(x) * (world.rank + 1)).sum().backward()
    assert world.rank or x.grad.tolist() == [sum(range(world.size + 1))] * 3
    assert not call(None if world.rank else x.detach()).requires_grad


def test_a_rank_that_needs_no_gradient_still_contributes(world):
    x = random(world.rank, 3).requires_grad_(world.rank == 0)
    mt.allreduce(x).sum().backward()
    assert x.grad is None if world.rank else x.grad.tolist() == [world.size] * 3
    with torch.no_grad():
        assert not mt.allreduce(x, "max").requires_grad


def test_bfloat16_results_can_be_changed_in_place(world):
    for call in (mt.allreduce, mt.ops.c_allreduce_sum):
        x = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
        call(x).mul_(2).sum().backward()
        assert x.grad.tolist() == [2 * world.size] * 3


def test_on_a_process_group(world):
    members = list(range(0, world.size, 2))
    group = torch.distributed.new_group(members)
    if world.rank in members:
        x = torch.ones(1, requires_grad=True)
        mt.allgather(x, comm=group).sum().backward()
        assert x.grad.item() == len(members)


def test_a_tensor_parallel_language_model(world):
    rank, size = world.rank, world.size
    classes, width = 4 * size, 2 * size
    ids = torch.arange(10).reshape(2, 5) * 7 % classes
    labels = (ids + 1) % classes
    labels[0, 0] = -100
    shapes = [
        (classes, width),
        (width, 3 * size),
        (3 * size, width),
        (width, width),
        (width, classes),
    ]
    axes = [0, 1, 0, 1, 1]
    whole = [random(i, *shape).requires_grad_() for i, shape in enumerate(shapes)]
    table, up, down, mix, head = whole
    hidden = (table[ids] @ up).tanh() @ down
    logits = (hidden.cos() @ mix) @ head
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    expected.backward()

    mine = [
        w.detach().chunk(size, a)[rank].requires_grad_() for w, a in zip(whole, axes, strict=True)
    ]
    table, up, down, mix, head = mine
    ops = mt.ops
    embedded = ops.mp_allreduce_sum(ops.c_embedding(table, ids, start_index=4 * rank))
    partial = (ops.c_identity(embedded) @ up).tanh() @ down
    hidden = ops.c_allreduce_sum(partial, use_model_parallel=True)
    hidden = ops.c_concat(ops.c_split(hidden).cos())
    logits = ops.c_identity(ops.c_concat(ops.c_identity(hidden) @ mix)) @ head
    _, losses = ops.c_softmax_with_cross_entropy(logits, labels[..., None])
    losses.sum().backward()
    torch.testing.assert_close(losses.sum(), expected)
    for shard, weight, axis in zip(mine, whole, axes, strict=True):
        torch.testing.assert_close(shard.grad, weight.grad.chunk(size, axis)[rank])


def test_expert_routing(world):
    rank, size = world.rank, world.size
    counts = [(torch.arange(2 * size) + peer) % 3 for peer in range(size)]
    incoming = torch.cat([each.view(size, 2)[rank] for each in counts])
    scales = torch.arange(2.0, 2 * size + 2)

    def routed(x):
        rows = mt.ops.global_scatter(x, counts[rank], incoming)
        mine = scales.view(size, 2)[rank].repeat_interleave(incoming.view(size, 2).sum(0))
        return mt.ops.global_gather((rows * mine[:, None]).cos(), counts[rank], incoming.tolist())

    def serial(xs, peer):
        return (xs[peer] * scales.repeat_interleave(counts[peer])[:, None]).cos()

    assert_matches_one_process(world, lambda peer: (int(counts[peer].sum()), 3), routed, serial)


def test_what_has_no_gradient_is_refused(world):
    x = random(0, 2, 4).requires_grad_()
    with pytest.raises(ValueError, match="'max' has no gradient"):
        mt.allreduce(x, "max")
    with pytest.raises(ValueError, match="no gradient with these attributes"):
        mt.ops.c_allreduce(x, reduce_type=2)
    with pytest.raises(ValueError, match="cannot follow out="):
        mt.ops.c_allgather(x, use_calc_stream=False)
    with pytest.raises(TypeError, match="its attributes are"):
        mt.ops.c_identity(x, ring=1)
    with pytest.raises(TypeError, match=r"must be a torch\.Tensor"):
        mt.allreduce([x])
    softmax, _ = mt.ops.c_softmax_with_cross_entropy(x, torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="only the gradient of loss"):
        softmax.sum().backward()
