"""mpicoll.jax under each transformation, against one process that holds the whole problem."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mpicoll
from tests.gradient_cases import LINEAR, random, rank_counts

jax = pytest.importorskip("jax")
jnp = jax.numpy
mj = pytest.importorskip("mpicoll.jax")

sizes = rank_counts(2, slow=3)
assert_close = partial(assert_allclose, atol=1e-12, strict=True)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("case", LINEAR, ids=str)
def test_collective(world, case):
    rank, size = world.rank, world.size
    xs, ts = case.inputs(size), case.inputs(size, seed=50)
    y, dy = case.result(xs, rank, zeros=True), case.result(ts, rank, zeros=True)

    def call(x):
        return case.call(mj, x, rank, size)

    @jax.jit
    def transformed(x, t):
        gradient = jax.grad(lambda x: (rank + 1) * jnp.sin(call(x)).sum())
        return (
            jax.jvp(call, (x,), (t,)),
            jax.vmap(call)(jnp.stack([x, t])),
            jax.jvp(gradient, (x,), (t,)),
            jax.grad(lambda x: jnp.vdot(gradient(x), t))(x),
        )

    forward, batch, (gradient, curvature), reverse = transformed(xs[rank], ts[rank])
    assert_close(np.stack(forward), np.stack([y, dy]))
    assert_close(batch, np.stack([y, dy]))
    assert_close(gradient, case.gradient(xs, rank))
    assert_close(curvature, case.curvature(xs, ts, rank))
    assert_close(reverse, case.curvature(xs, ts, rank))
    assert_close(call(xs[rank]), y)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_checkpointed_scan_of_pytrees(world, wrap):
    weights = {"gain": random(0, (3, 4)), "bias": [random(1, (3,))]}
    data = random(2, (world.size, 4))

    def loss(weights, x, average):
        @jax.checkpoint
        def layer(x, w):
            mean = average({"x": jnp.sin(x * w["gain"]), "shift": x.sum(-1) * w["bias"][0]})
            return x * mean["x"] + mean["shift"], None

        return jnp.cos(jax.lax.scan(layer, x, weights)[0]).sum()

    def alone(weights):
        return loss(weights, data, partial(jax.tree.map, lambda leaf: leaf.mean(0)))

    def step(weights, x):
        return mj.allreduce(jax.value_and_grad(loss)(weights, x, partial(mj.allreduce, op="avg")))

    found = wrap(step)(weights, data[world.rank])
    jax.tree.map(assert_close, found, jax.jit(jax.value_and_grad(alone))(weights))


def test_leaves_of_any_dtype_and_shape(world):
    def tree(rank):
        values = np.arange(3) + rank
        kinds = ("int8", "bfloat16", "complex64", "float32")
        return {kind: values.astype(kind) for kind in kinds} | {"": [np.ones((0, 2)), 1.5, None]}

    found = jax.jit(lambda x: (mj.allreduce(x), mj.broadcast(x, root=1)))(tree(world.rank))
    total = jax.tree.map(lambda *xs: sum(xs[1:], xs[0]), *map(tree, range(world.size)))
    jax.tree.map(partial(assert_array_equal, strict=True), found, (total, tree(1)))
    assert mj.allreduce({}) == {}

    def counted(x):
        total, count = mj.allreduce((x, 1))
        return total / count

    assert jax.grad(counted)(1.0) == pytest.approx(1)


def test_calls_keep_program_order_whatever_each_rank_uses(world):
    slow = jnp.eye(200)

    @jax.jit
    def program(x):
        # Here XLA would rather start with another call on each rank, and drop some.
        delayed = x * jnp.linalg.matrix_power(slow * x[0] / x[0], 8)[0, 0]
        inputs = [delayed if i == world.rank else x for i in range(3)]
        return [mj.allreduce(10**i * each) for i, each in enumerate(inputs)][world.rank]

    for step in range(1, 20):
        assert program(jnp.full(2, float(step)))[0] == step * world.size * 10**world.rank


def scanned(function):
    return lambda x: jax.lax.map(function, x)


@pytest.mark.parametrize("wrap", [partial, jax.jit, jax.checkpoint, scanned])
def test_a_rank_that_ignores_a_result_joins_its_backward_pass(world, wrap):
    def loss(x):
        total = wrap(mj.reduce)(x)
        return total.sum() if world.rank == 0 else (3 * x).sum()

    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss))):
        assert gradient(jnp.ones(2)).tolist() == [4 if world.rank else 1] * 2


def test_a_checkpoint_does_not_repeat_a_call(world):
    def loss(x):
        return jnp.sin(mj.allreduce(jnp.sin(x)))

    wrap = jax.checkpoint if world.rank else partial
    expected = world.size * np.cos(world.size * np.sin(1)) * np.cos(1)
    assert jax.jit(jax.grad(wrap(loss)))(1.0) == pytest.approx(expected)


def test_the_ring_is_free_while_jax_runs_in_the_background(world):
    slow = jax.jit(lambda a: (a @ a @ a)[0, :2])
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: mj.allreduce(x, "max"), x))
    for step in range(4):
        pending = loop(slow(jnp.eye(300)) * world.rank)
        assert world.allreduce(step) == step * world.size
        assert mj.allreduce(step) == step * world.size
        assert pending.tolist() == [world.size - 1, 0]


def test_reductions_without_a_gradient(world):
    def program(x):
        return mj.exscan(x, "max"), mj.exscan(x, "prod"), mj.allreduce([x, 2 * x], np.hypot)[1]

    xs, rank = np.arange(2.0, world.size + 2), world.rank
    expected = xs[:rank].max(initial=0), xs[:rank].prod(), 2 * np.linalg.norm(xs)
    assert_close(np.stack(jax.jit(program)(xs[rank])), np.array(expected))


def test_other_rings(world):
    for _ in range(2):
        with world.split(world.rank % 2) as ring:
            found = jax.jit(partial(mj.allgather, comm=ring))(world.rank)
            assert found.tolist() == list(range(world.rank % 2, world.size, 2))


def test_errors_reach_the_caller_and_leave_the_ring_working(world):
    x = jnp.ones(2 + (world.rank == 0)).block_until_ready()
    with pytest.raises(mpicoll.MismatchError):
        mj.allreduce(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError: allreduce: the ranks"):
        jax.jit(mj.allreduce)(x)
    with pytest.raises(mpicoll.PeerError if world.rank else ValueError, match="unknown op"):
        mj.allreduce(1.0, "sum" if world.rank else "summ")
    with pytest.raises(mpicoll.MismatchError):
        if world.rank:
            mj.allreduce(mj.allreduce(1.0))
        else:
            jax.jvp(mj.allreduce, (1.0,), (1.0,))
    with pytest.raises(ValueError, match="recv_counts is"):
        mj.allgatherv(jnp.ones(1), recv_counts=[world.size] + [0] * (world.size - 1))
    assert jax.jit(mj.allreduce)(1) == world.size


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax.grad(partial(mj.allreduce, op="max"))(1.0), "'max' has no gradient"),
        (lambda: mj.broadcast(None), "needs its shape on every rank"),
        (lambda: mj.allgatherv(jnp.ones(2)), "recv_counts is needed"),
        (lambda: jax.jit(mj.scatter)(jnp.ones(7)), "not divisible"),
        (lambda: jax.jit(partial(mj.allreduce, op="avg"))(1), "not defined for int"),
        (lambda: mj.broadcast(jax.random.key(0)), "key_data"),
        (lambda: mj.broadcast(np.ones(2, jnp.int4)), "into a byte"),
    ],
)
def test_bad_arguments(world, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
