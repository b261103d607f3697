"""mpicoll.paddle, eagerly and under to_static, against one process that holds the whole problem."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mpicoll
from tests.gradient_cases import LINEAR, random, rank_counts
from tests.operator_cases import assert_parameters_are_guarded

paddle = pytest.importorskip("paddle")
mp = pytest.importorskip("mpicoll.paddle")

sizes = rank_counts(2, slow=3)
MODES = {
    "eager": lambda function: function,
    "to_static": paddle.jit.to_static,
    "full_graph": partial(paddle.jit.to_static, full_graph=True),
}
in_each_mode = pytest.mark.parametrize("mode", MODES)


def leaf(array):
    return paddle.to_tensor(array, stop_gradient=False)


def assert_close(tensor, expected):
    assert_allclose(np.asarray(tensor), np.asarray(expected), atol=1e-12, strict=True)


@pytest.mark.parametrize("case", LINEAR, ids=str)
def test_two_orders_of_derivative(world, case):
    rank, size = world.rank, world.size
    xs, ts = case.inputs(size), case.inputs(size, seed=50)
    y = case.call(mp, x := leaf(xs[rank]), rank, size)
    assert_close(y, case.result(xs, rank))
    (grad,) = paddle.grad((rank + 1) * y.sin().sum(), x, create_graph=True)
    assert_close(grad, case.gradient(xs, rank))
    (grad * paddle.to_tensor(ts[rank])).sum().backward()
    assert_close(x.grad, case.curvature(xs, ts, rank))


@pytest.mark.parametrize("mode", ["to_static", "full_graph"])
def test_independent_calls_in_one_static_function(world, mode):
    rank, size = world.rank, world.size
    calls = [case.call for case in LINEAR]

    def program(inputs):
        results = [calls[i](mp, inputs[i] * 1, rank, size) for i in range(len(calls))]
        return [y.detach() for y in results], (rank + 1) * sum([y.sin().sum() for y in results])

    static = MODES[mode](program)
    for seed in (0, 10):
        everyone = [case.inputs(size, seed) for case in LINEAR]
        results, loss = static(inputs := [leaf(xs[rank]) for xs in everyone])
        loss.backward()
        for case, xs, x, y in zip(LINEAR, everyone, inputs, results, strict=True):
            assert_close(y, case.result(xs, rank))
            assert_close(x.grad, case.gradient(xs, rank))


@in_each_mode
def test_calls_whose_result_a_rank_does_not_use(world, mode):
    rank = world.rank

    def program(x):
        peak = mp.allreduce(x.detach(), "max")
        total = mp.allreduce(x * x)
        last = mp.allreduce(x.detach())
        return total.sum() if rank else (total * peak + last).sum()

    size, x = world.size, leaf([rank + 1.0])
    MODES[mode](program)(x).backward()
    assert x.grad.item() == 2 * (rank + 1) * (2 * size - 1)
    total, last = sum(r * r for r in range(size + 1)), sum(range(size + 1))
    with paddle.no_grad():
        assert MODES[mode](program)(x.detach()).item() == (total if rank else total * size + last)


def test_lengths_that_change_between_runs_of_a_static_program(world):
    def program(x):
        return mp.allgatherv(x).square().sum()

    spec = paddle.static.InputSpec([None, 2], "float64", stop_gradient=False)
    static = paddle.jit.to_static(program, [spec], full_graph=True)
    for extra in (1, 3):
        static(x := leaf(random(extra, (world.rank + extra, 2)))).backward()
        assert_close(x.grad, 2 * world.size * x)


@in_each_mode
def test_operators(world, mode):
    rank, size, ops = world.rank, world.size, mp.ops
    ids = paddle.arange(6) * 5 % (2 * size)
    table = leaf(random(0, (2 * size, 2 * size)))
    expected = paddle.nn.functional.cross_entropy(table[ids].sin(), ids, reduction="sum")
    expected.backward()
    sent = [int(peer == (rank + 1) % size) * 6 for peer in range(size)]
    received = [int(peer == (rank - 1) % size) * 6 for peer in range(size)]

    def program(rows, ids):
        hidden = ops.mp_allreduce_sum(ops.c_embedding(rows, ids, start_index=2 * rank))
        away = ops.global_scatter(ops.c_split(ops.c_concat(ops.c_split(hidden))), sent, received)
        logits = ops.global_gather(away.sin(), sent, received)
        return ops.c_softmax_with_cross_entropy(logits, ids)[1].sum()

    loss = MODES[mode](program)(rows := leaf(table.numpy()[2 * rank : 2 * rank + 2]), ids)
    loss.backward()
    assert_close(loss, expected)
    assert_close(rows.grad, table.grad[2 * rank : 2 * rank + 2])


@pytest.mark.exhaustive
@pytest.mark.ranks(2)
@pytest.mark.parametrize("repeat", range(40))
def test_paddles_threads_may_free_one_result_while_another_is_made(world, repeat):
    test_operators(world, "full_graph")


def test_every_declared_gradient_is_offered():
    assert set(filter(mpicoll.ops.gradient_of, mpicoll.ops.OPERATORS)) <= set(dir(mp.ops))


def test_plain_operators_do_not_lose_a_parameters_gradient(world):
    def as_parameter(x):
        initial = paddle.nn.initializer.Assign(x)
        return paddle.create_parameter(x.shape, x.dtype, default_initializer=initial)

    assert_parameters_are_guarded(world, paddle, as_parameter, paddle.to_tensor, mp.ops)


def test_ranks_that_need_no_gradient_join_the_backward_pass(world):
    x = None if world.rank else leaf([1.0, 2.0])
    (mp.broadcast(x) * (world.rank + 1)).sum().backward()
    assert world.rank or x.grad.tolist() == [sum(range(world.size + 1))] * 2
    x = paddle.ones([2], "bfloat16")
    x.stop_gradient = world.rank > 0
    mp.allreduce(x).astype("float32").sum().backward()
    assert x.grad is None if world.rank else x.grad.astype("int32").tolist() == [world.size] * 2


@in_each_mode
def test_errors_reach_the_caller(world, mode, capfd):
    def total(x):
        return mp.allreduce(x)

    def highest(x):
        return mp.allreduce(x, "max")

    with pytest.raises(SystemError if mode == "full_graph" else mpicoll.MismatchError) as raised:
        MODES[mode](total)(paddle.ones([2 + (world.rank == 0)]))
    assert "the ranks made different calls" in f"{raised.value}{capfd.readouterr().err}"
    with pytest.raises(ValueError, match="'max' has no gradient"):
        MODES[mode](highest)(leaf([1.0]))
    assert mp.allreduce(paddle.ones([1])).item() == world.size


def test_a_call_that_a_static_program_cannot_order_is_refused(world):
    def program(x):
        if x.sum() > 0:
            x = mp.allreduce(x)
        return x

    with pytest.raises(NotImplementedError, match="without full_graph"):
        MODES["full_graph"](program)(paddle.ones([1]))
    assert MODES["to_static"](program)(paddle.ones([1])).item() == world.size


class Branching(paddle.nn.Layer):
    def __init__(self, seed):
        super().__init__()
        paddle.seed(seed)
        self.shared, self.rare, self.never = (paddle.nn.Linear(3, 3) for _ in range(3))
        self.register_buffer("offset", paddle.rand([3]))
        self.to(dtype="float64")

    def forward(self, x, rare):
        x = self.shared(self.shared(x + self.offset).tanh())
        return self.rare(x) if rare else x


@in_each_mode
def test_data_parallel_training_with_accumulation_and_unused_parameters(world, mode):
    model, alone = mp.DataParallel(Branching(world.rank)), Branching(0)
    run = MODES[mode](model)
    optimizers = [paddle.optimizer.Momentum(0.1, parameters=m.parameters()) for m in (model, alone)]

    def loss(model, rank, step, part):
        x = paddle.to_tensor(random(100 * step + 10 * part + rank, (4, 3)))
        return model(x, (rank, part) == (1, 0)).square().mean()

    for rank in (0, 1):  # Paddle clears a parameter's gradient when it builds a static program.
        loss(run, rank, 0, 0)
    for step in range(3):
        for part in range(3):
            with model.no_sync() if part < step else nullcontext():
                loss(run, world.rank, step, part).backward()
            for rank in range(world.size):
                (loss(alone, rank, step, part) / world.size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad(set_to_zero=step == 1)
    assert model.state_dict().keys() == alone.state_dict().keys()
    for name, value in alone.state_dict().items():
        assert_close(model.state_dict()[name], value)


def test_data_parallel_gradients_of_every_kind(world):
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = paddle.nn.Embedding(4, 1, sparse=True)
            self.own, self.thawed, self.unused = (self.create_parameter([1]) for _ in range(3))
            self.own.no_sync, self.thawed.stop_gradient = True, True

        def forward(self, x, ids):
            if ids is None:
                return 2 * x
            return self.table(ids).sum() + x * (self.own + self.thawed)

    rank, size, model = world.rank, world.size, mp.DataParallel(inner := Model())
    inner.thawed.stop_gradient = False
    with model.no_sync():
        model(leaf([float(rank)]), paddle.to_tensor([rank, rank])).backward()
    assert inner.thawed.grad.item() == rank
    model(leaf([0.0]), None if rank else paddle.to_tensor([3])).backward()
    counts = [2] * size + [0] * (3 - size) + [1]
    assert_allclose(inner.table.weight.grad.numpy().ravel() * size, counts, rtol=1e-6)
    assert (inner.own.grad.item(), inner.thawed.grad.item()) == (rank, (size - 1) / 2)
    assert inner.unused.grad is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_data_parallel_with_recomputation(world, reentrant):
    from paddle.distributed.fleet.utils import recompute

    class Recomputed(Branching):
        def forward(self, x, rare):
            return self.never(recompute(self.rare, self.shared(x), use_reentrant=reentrant))

    model, alone = mp.DataParallel(Recomputed(world.rank)), Recomputed(0)
    xs = [paddle.to_tensor(random(rank, (2, 3))) for rank in range(world.size)]
    model(xs[world.rank], True).square().mean().backward()
    alone(paddle.concat(xs), True).square().mean().backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_close(ours.grad, expected.grad)


def test_data_parallel_with_float32_gradients_of_half_parameters(world):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

    class Scaled(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.common, self.rare = (self.create_parameter([1], dtype="float16") for _ in range(2))

        def forward(self, x):
            return x * self.common.cast("float32") + (
                0 if world.rank else self.rare.cast("float32")
            )

    model = mp.DataParallel(MixPrecisionLayer(inner := Scaled()))
    model(paddle.full([1], world.rank + 1.0)).backward()
    found = [parameter.main_grad.item() for parameter in inner.parameters()]
    assert found == pytest.approx([(world.size + 1) / 2, 1 / world.size])


def test_models_that_differ_are_refused(world):
    with pytest.raises(mpicoll.MismatchError, match=r"rank 0 has weight.*\[2, 1\], rank 1.*\[2, 2"):
        mp.DataParallel(paddle.nn.Linear(2, 1 + world.rank))


def test_only_the_latest_wrapper_of_a_layer_averages(world):
    layer = paddle.nn.Linear(1, 1)
    mp.DataParallel(layer)
    model, x = mp.DataParallel(layer), paddle.full([1, 1], float(world.rank))
    with model.no_sync():
        model(x).backward()
    assert layer.weight.grad.item() == world.rank
