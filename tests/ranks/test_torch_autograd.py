"""Gradients across ranks, against one process that holds the whole problem."""

import pytest

import mpicoll
from tests.gradient_cases import rank_counts
from tests.operator_cases import assert_parameters_are_guarded
from tests.ranks.torch_groups import default_group  # noqa: F401

torch = pytest.importorskip("torch")
F, forward_ad = torch.nn.functional, torch.autograd.forward_ad
mt = pytest.importorskip("mpicoll.torch")

sizes = rank_counts(1, 3, slow=2)


def random(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def loss_of(rank, y):
    weights = torch.arange(y.numel(), dtype=y.dtype).reshape(y.shape).add(0.3 * rank).cos()
    return (y.sin() * weights).sum()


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
    assert_transforms_match(world, [each.detach() for each in xs], call, serial)


def assert_transforms_match(world, xs, call, serial):
    """Forward mode, and torch.func's transforms, alone and nested."""
    rank, ranks, func = world.rank, range(world.size), torch.func
    ts = [random(50 + peer, *x.shape) for peer, x in enumerate(xs)]
    x, t = xs[rank], ts[rank]

    def alone(xs):
        return serial(xs, rank)

    def gradients_alone(xs):
        return func.grad(lambda xs: sum(loss_of(r, serial(xs, r)) for r in ranks))(xs)[rank]

    def batch(x, t):
        return torch.stack([x, t])

    expected = func.jvp(alone, (xs,), (ts,))
    with torch.no_grad(), forward_ad.dual_level():
        found = forward_ad.unpack_dual(call(forward_ad.make_dual(x, t)))
        torch.testing.assert_close(tuple(found), expected)
    torch.testing.assert_close(func.jvp(call, (x,), (t,)), expected)
    batches = list(map(batch, xs, ts))
    torch.testing.assert_close(func.vmap(call)(batches[rank]), batch(alone(xs), alone(ts)))
    torch.testing.assert_close(
        func.jvp(func.vmap(call), (batches[rank],), (batch(t, t),))[1][0], expected[1]
    )
    gradient = func.grad(lambda x: loss_of(rank, call(x)))
    torch.testing.assert_close(func.vmap(gradient)(batches[rank])[1], gradients_alone(ts))
    torch.testing.assert_close(
        func.jvp(gradient, (x,), (t,)), func.jvp(gradients_alone, (xs,), (ts,))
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
    "scan": (lambda x, last: mt.scan(x), lambda xs, rank: sum(xs[: rank + 1])),
    "exscan": (
        lambda x, last: mt.exscan(x, "avg"),
        lambda xs, rank: mean(xs[:rank]) if rank else xs[0].flatten()[:0],
    ),
    "reduce_scatterv": (
        lambda x, last: mt.reduce_scatterv(x[:, 1:], axis=1),
        lambda xs, rank: block(sum(xs)[:, 1:], xs, rank, 1),
    ),
    "transpose": (
        lambda x, last: mt.alltoall(x, split_axis=-1),
        lambda xs, rank: block(torch.cat(xs), xs, rank, 1),
    ),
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
    "uneven transpose": (
        lambda x, last: mt.alltoallv(x.T, concat_axis=-1),
        lambda xs, rank: block(torch.cat(xs).T, xs, rank),
    ),
    "uneven columns": (
        lambda x, last: mt.gatherv(x.T, root=last, axis=1),
        on_last(lambda xs: torch.cat(xs).T),
    ),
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
    with pytest.raises(ValueError, match="'max' has no gradient"):
        torch.func.jvp(lambda x: mt.allreduce(x, "max"), (x,), (x,))
    with pytest.raises(NotImplementedError, match="reverse mode only"):
        torch.func.jvp(lambda x: mt.ops.c_softmax_with_cross_entropy(x, [0, 1]), (x,), (x,))
    (grad,) = torch.autograd.grad(mt.ops.c_embedding(x, [0]).square().sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="c_embedding_grad has no gradient"):
        grad.sum().backward()


def test_model_parallel_operators_under_transforms(world):
    rank, size, func = world.rank, world.size, torch.func
    table, direction = random(0, 2 * size, 2 * size), random(1, 2 * size, 2 * size)
    ids = torch.arange(6).reshape(3, 2) * 5 % (2 * size)

    def sharded(rows, ids):
        hidden = mt.ops.mp_allreduce_sum(mt.ops.c_embedding(rows, ids, start_index=2 * rank))
        return mt.ops.c_concat(mt.ops.c_split(hidden).sin())

    def sharded_loss(rows, ids):
        logits = mt.ops.c_split(sharded(rows, ids))
        return mt.ops.c_softmax_with_cross_entropy(logits, ids)[1].sum()

    def loss(table, ids):
        return F.cross_entropy(table[ids].sin(), ids, reduction="sum")

    mine = slice(2 * rank, 2 * rank + 2)
    torch.testing.assert_close(
        func.jvp(lambda rows: sharded(rows, ids), (table[mine],), (direction[mine],)),
        func.jvp(lambda table: table[ids].sin(), (table,), (direction,)),
    )
    torch.testing.assert_close(
        func.vmap(func.grad(sharded_loss), (None, 0))(table[mine], ids),
        func.vmap(func.grad(loss), (None, 0))(table, ids)[:, mine],
    )


def test_jacobians_and_nested_batches(world):
    x, func = random(0, 2, 3), torch.func  # With one x on all ranks, the call is a product.

    def parallel(x):
        return mt.allreduce(x.sin()).square().sum()

    def alone(x):
        return (world.size * x.sin()).square().sum()

    torch.testing.assert_close(func.jacfwd(parallel)(x), func.grad(alone)(x))
    torch.testing.assert_close(func.hessian(parallel)(x), func.hessian(alone)(x))
    torch.testing.assert_close(func.jacrev(func.jacrev(parallel))(x), func.hessian(alone)(x))
    nested = func.vmap(func.vmap(mt.allgather), 1)(x + world.rank)
    torch.testing.assert_close(nested, x.T[..., None] + torch.arange(world.size))


def test_plain_operators_refuse_a_tangent(world):
    x, ops = random(0, world.size, world.size), mpicoll.ops
    calls = [
        ops.c_identity,
        ops.c_allreduce_sum,
        ops.partial_allgather,
        lambda x: ops.c_embedding(x, [0]),
        lambda x: ops.c_split(x, use_calc_stream=False).wait(),
    ]
    for call in calls * 2:
        call(x)
        with forward_ad.dual_level(), pytest.raises(ValueError, match="tangent"):
            call(forward_ad.make_dual(x, x))
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            torch.func.jvp(call, (x,), (x,))


def test_a_tangent_on_one_rank_reaches_all(world):
    x, t = random(world.rank, 3), random(9, 3)
    with forward_ad.dual_level():
        dual = x if world.rank else forward_ad.make_dual(x, t)
        for y in (mt.allreduce(dual), mt.broadcast(None if world.rank else dual)):
            torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, t)
    _, found = torch.func.jvp(lambda x: mt.allreduce(x.detach() if world.rank else x), (x,), (t,))
    torch.testing.assert_close(found, t)


@pytest.mark.mpi(min_size=2)
def test_ranks_that_differ_in_what_they_differentiate_are_refused(world):
    x, constant = random(0, 3).requires_grad_(), random(1, 3)
    for transform in (torch.func.grad, torch.func.vmap):
        with pytest.raises(mpicoll.MismatchError, match="on all ranks or on none"):
            transform(lambda x: mt.allreduce(constant if world.rank else x).sum())(constant)
    results = mt.allreduce(x), mt.allreduce(2 * x)
    with pytest.raises(mpicoll.MismatchError, match="the gradient of call"):
        results[world.rank == 0].sum().backward()
    with (
        pytest.raises((ValueError, mpicoll.PeerError), match="here it is in no_grad"),
        torch.set_grad_enabled(world.rank > 0),
    ):
        mt.allreduce(x)
    assert mt.allreduce(torch.ones(1)) == world.size


def test_arguments_count_by_their_value_at_the_call(world):
    x, root = random(world.rank, 2).requires_grad_(), torch.tensor(world.size - 1)
    y = mt.broadcast(x, root=root)
    root.zero_()
    y.sum().backward()
    assert x.grad.tolist() == [world.size * (world.rank == world.size - 1)] * 2


def test_plain_operators_do_not_lose_a_parameters_gradient(world):
    assert_parameters_are_guarded(world, torch, torch.nn.Parameter, torch.tensor, mt.ops)
