"""A call of each operator that takes and gives arrays, and its result in serial NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from mpicoll import ops
from mpicoll.conformance.inputs import values
from mpicoll.conformance.oracle import reduced

ROWS, WIDTH, EXPERTS = 3, 4, 3


class Case(NamedTuple):
    name: str
    inputs: Callable  # (rank, size, dtype) -> the positional arguments
    serial: Callable  # (each rank's inputs) -> each rank's result
    attrs: Callable = lambda rank, size: {}
    floats_only: bool = False
    exact: bool = True
    label: str = ""

    def __str__(self):
        return self.name + self.label

    def attributes(self, comm):
        ring = {"ring_id": comm.ring_id} if "ring_id" in ops.OPERATORS[self.name].defaults else {}
        return ring | self.attrs(comm.rank, comm.size)

    def call(self, comm, *inputs, **extra):
        return getattr(ops, self.name)(*inputs, **self.attributes(comm), **extra)

    def expected(self, comm, dtype):
        return self.serial([self.inputs(r, comm.size, dtype) for r in range(comm.size)])[comm.rank]

    def check(self, result, expected):
        if isinstance(expected, tuple):
            for pair in zip(result, expected, strict=True):
                self.check(*pair)
        elif expected is None:
            assert result is None
        elif self.exact:
            np.testing.assert_array_equal(result, expected, strict=True)
        else:
            assert_close(result, expected)


def assert_close(result, expected, half_atol=1e-7):
    """Equal but for rounding: one step of a half type, a few of the others."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    rtol = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-5, "float64": 1e-13}[str(result.dtype)]
    atol = half_atol if result.itemsize == 2 else rtol / 10
    np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol, atol)


def data(shape, dtype, rank, seed=0):
    return values(shape, dtype, rank, seed, edges=False)


def block(rank, size, dtype):
    return (data((2 * size, 3, 2 * size), dtype, rank),)


def firsts(inputs):
    return [each[0] for each in inputs]


def to_all(combine):
    return lambda inputs: [combine(firsts(inputs))] * len(inputs)


def to_last(op):
    return lambda inputs: [None] * (len(inputs) - 1) + [reduced(firsts(inputs), op)]


def reducing(op):
    return to_all(lambda xs: reduced(xs, op))


def placed(rank, size):
    return {"nranks": size, "rank": rank}


def _alltoall(inputs):
    size = len(inputs)
    return [np.concatenate([np.split(x, size)[r] for x in firsts(inputs)]) for r in range(size)]


def _partial_allgather(xs):
    chunks = [np.split(x.ravel(), len(xs))[rank] for rank, x in enumerate(xs)]
    return np.concatenate(chunks).reshape(xs[0].shape)


def _counts(size):
    """[source, destination, expert], with some zeros."""
    return np.random.default_rng(size).integers(0, 4, (size, size, EXPERTS))


def _routed(gather):
    def inputs(rank, size, dtype):
        counts = _counts(size)[rank].ravel(), _counts(size)[:, rank].ravel()
        return data((counts[gather].sum(), WIDTH), dtype, rank), *counts

    return inputs


def _journeys(size):
    """Each row's (source, destination, expert), in the order in which the sources hold them."""
    return [trip for trip, count in np.ndenumerate(_counts(size)) for _ in range(count)]


def _arrival_order(trips):
    return sorted(range(len(trips)), key=lambda i: (trips[i][1], trips[i][2], trips[i][0]))


def _global_scatter(inputs):
    trips, rows = _journeys(len(inputs)), np.concatenate(firsts(inputs))
    order = _arrival_order(trips)
    return [rows[[i for i in order if trips[i][1] == rank]] for rank in range(len(inputs))]


def _global_gather(inputs):
    trips = _journeys(len(inputs))
    rows = np.concatenate(firsts(inputs))[np.argsort(_arrival_order(trips))]
    return [rows[[trip[0] == rank for trip in trips]] for rank in range(len(inputs))]


def _embedding_inputs(rank, size, dtype):
    ids = np.random.default_rng(1).integers(0, ROWS * size, (4, 2 * size))
    return data((ROWS, WIDTH), dtype, rank), ids


def _embedding(inputs):
    ids, table = inputs[0][1], np.concatenate(firsts(inputs))
    zero = np.zeros((), table.dtype)
    return [np.where((ids // ROWS == r)[..., None], table[ids], zero) for r in range(len(inputs))]


def _embedding_grad_inputs(rank, size, dtype):
    w, ids = _embedding_inputs(rank, size, dtype)
    return w, ids, data((*ids.shape, WIDTH), dtype, 0, seed=2)


def _embedding_grad(inputs):
    w, ids, grad = inputs[0]
    one_hot = ids.reshape(-1, 1) == np.arange(ROWS * len(inputs))
    whole = one_hot.T @ grad.reshape(-1, WIDTH).astype(float)
    return np.split(whole.astype(w.dtype), len(inputs))


def softmax_and_loss(logits, label, ignore_index=-100):
    """Of whole rows, in float64."""
    shifted = logits.astype(float) - logits.astype(float).max(-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    counted = label != ignore_index
    losses = np.where(counted, -np.take_along_axis(logs, label * counted, -1), 0)
    return np.exp(logs), losses.mean(-1, keepdims=True)


def logits_grad(softmax, label, loss_grad, ignore_index=-100):
    one_hot = label[..., None] == np.arange(softmax.shape[-1])
    terms = (softmax.astype(float)[..., None, :] - one_hot) * (label != ignore_index)[..., None]
    return terms.mean(-2) * np.asarray(loss_grad, float)


def _softmax_inputs(rank, size, dtype):
    label = np.random.default_rng(3).integers(0, WIDTH * size, (2, ROWS, 1))
    label[1, 1] = -100
    return data((2, ROWS, WIDTH), dtype, rank) / np.array(4, dtype), label


def _softmax(inputs):
    logits = np.concatenate(firsts(inputs), -1)
    softmax, loss = (each.astype(logits.dtype) for each in softmax_and_loss(logits, inputs[0][1]))
    return [(shard, loss) for shard in np.split(softmax, len(inputs), -1)]


def _softmax_grad_inputs(rank, size, dtype):
    forward = [_softmax_inputs(r, size, dtype) for r in range(size)]
    return _softmax(forward)[rank][0], forward[0][1], data((2, ROWS, 1), dtype, 0, seed=4)


def _softmax_grad(inputs):
    softmax = np.concatenate(firsts(inputs), -1)
    return np.split(logits_grad(softmax, *inputs[0][1:]).astype(softmax.dtype), len(inputs), -1)


def _shard(rank, size):
    return {"start_index": ROWS * rank, "vocab_size": ROWS * size}


def _last(attribute):
    return lambda rank, size: {attribute: size - 1}


def _fixed(**attrs):
    return lambda rank, size: attrs


def _sized(rank, size):
    return {"nranks": size}


REDUCTIONS = ["sum", "prod", "max", "min", "avg"]
CASES = [
    *(Case(f"c_allreduce_{op}", block, reducing(op), floats_only=op == "avg") for op in REDUCTIONS),
    *(
        Case(f"c_reduce_{op}", block, to_last(op), _last("root_id"), floats_only=op == "avg")
        for op in REDUCTIONS
    ),
    *(
        Case("c_allreduce", block, reducing(op), _fixed(reduce_type=number), label=f"-{op}")
        for number, op in enumerate(REDUCTIONS[:4])
    ),
    Case("c_allreduce_sum", block, reducing("sum"), _fixed(use_model_parallel=True), label="-mp"),
    Case("c_allreduce_sum", block, reducing("sum"), _fixed(cond=True), label="-true"),
    Case("c_allreduce_sum", block, firsts, _fixed(cond=np.array([False])), label="-false"),
    Case("mp_allreduce_sum", block, reducing("sum")),
    Case("c_identity", block, firsts),
    Case("c_broadcast", block, to_all(lambda xs: xs[-1]), _last("root")),
    Case("c_allgather", block, to_all(np.concatenate), _sized),
    Case("c_reducescatter", block, lambda all: np.split(reduced(firsts(all)), len(all)), _sized),
    Case("c_scatter", block, lambda all: np.split(all[-1][0], len(all)), _last("root")),
    Case("alltoall", block, _alltoall),
    Case("partial_allgather", block, to_all(_partial_allgather), placed),
    Case("c_concat", block, to_all(lambda xs: np.concatenate(xs, -1)), placed),
    Case(
        "c_split",
        block,
        lambda all: [np.split(x, len(all), -1)[rank] for rank, x in enumerate(firsts(all))],
        placed,
    ),
    Case("global_scatter", _routed(gather=False), _global_scatter),
    Case("global_gather", _routed(gather=True), _global_gather),
    Case("c_embedding", _embedding_inputs, _embedding, _shard),
    Case("c_embedding_grad", _embedding_grad_inputs, _embedding_grad, _shard, True, False),
    Case("c_softmax_with_cross_entropy", _softmax_inputs, _softmax, placed, True, False),
    Case(
        "c_softmax_with_cross_entropy_grad",
        _softmax_grad_inputs,
        _softmax_grad,
        placed,
        True,
        False,
    ),
]


def cases_with(parameter):
    return [case for case in CASES if parameter in ops.OPERATORS[case.name].defaults]


def check_converted(comm, convert, restore, dtypes, mutable=True):
    """Every operator takes what `convert` makes, and gives what `restore` turns into NumPy."""

    def restored(result):
        if isinstance(result, tuple):
            return tuple(map(restore, result))
        return None if result is None else restore(result)

    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for dtype in dtypes:
        cases = [case for case in CASES if "float" in dtype or not case.floats_only]
        for case in cases:
            inputs = [convert(each) for each in case.inputs(comm.rank, comm.size, dtype)]
            expected = case.expected(comm, dtype)
            case.check(restored(case.call(comm, *inputs)), expected)
            if case in cases_with("use_calc_stream"):
                work = case.call(comm, *inputs, use_calc_stream=False)
                case.check(restored(work.wait()), expected)
        x, theirs = convert(data((2, 3), dtype, comm.rank)), data((2, 3), dtype, before)
        for blocking in (True, True, False):  # A repeated call takes a quicker path.
            route = {"ring_id": comm.ring_id, "use_calc_stream": blocking}
            ops.send_v2(x, after, **route)
            ops.partial_send(x, after, num=2, id=1, **route)
            whole = ops.recv_v2(before, out_shape=[2, 3], dtype=x.dtype, like=x, **route)
            part = ops.partial_recv(before, out_shape=[2, 3], num=2, id=1, like=x, **route)
            whole, part = ops.c_sync_comm_stream([whole, part], comm.ring_id)
            np.testing.assert_array_equal(restore(whole), theirs, strict=True)
            np.testing.assert_array_equal(restore(part), [np.zeros(3), theirs[1]])
        if mutable:
            ops.partial_send(x, after, comm.ring_id, num=2)
            assert ops.partial_recv(before, comm.ring_id, num=2, out=part) is part
            np.testing.assert_array_equal(restore(part), theirs, strict=True)
            for case in filter(cases.__contains__, cases_with("out")):
                (y,), expected = (
                    case.inputs(comm.rank, comm.size, dtype),
                    case.expected(comm, dtype),
                )
                if expected is None or expected.shape == y.shape:
                    case.call(comm, y := convert(y), out=y)
                    case.check(None if expected is None else restore(y), expected)
        for order in (ops.c_wait_compute, ops.c_wait_comm, ops.barrier):
            assert order(ops.c_sync_calc_stream(x), comm.ring_id) is x


def assert_parameters_are_guarded(comm, framework, as_parameter, as_tensor, differentiable):
    """Each operator refuses a parameter, and each remedy that the error gives works."""
    for case in (case for case in CASES if not case.name.endswith("_grad")):
        x, *others = case.inputs(comm.rank, comm.size, "float64")
        parameter, expected = as_parameter(as_tensor(x)), case.expected(comm, "float64")

        def check(result, case=case, expected=expected):
            if isinstance(result, tuple):
                result, expected = result[1], expected[1]
            if expected is not None:
                case.check(result.detach().numpy(), expected)

        with pytest.raises(ValueError, match=f"^{case.name}: .* would be lost") as refusal:
            case.call(comm, parameter, *others)
        offered = f"mpicoll.{framework.__name__}.ops.{case.name}" in str(refusal.value)
        assert offered == bool(ops.gradient_of(case.name, **case.attributes(comm)))
        if offered:
            result = getattr(differentiable, case.name)(parameter, *others, **case.attributes(comm))
            check(result)
            (result[1] if isinstance(result, tuple) else result).sum().backward()
            assert tuple(parameter.grad.shape) == x.shape
        check(case.call(comm, parameter.detach(), *others))
        with framework.no_grad():
            check(case.call(comm, parameter, *others))
        if case in cases_with("use_calc_stream"):
            with pytest.raises(ValueError, match="would be lost"):
                case.call(comm, parameter, *others, use_calc_stream=False).wait()
            with framework.no_grad():
                work = case.call(comm, parameter, *others, use_calc_stream=False)
            check(work.wait())
        if case.name.startswith(("c_allreduce", "c_broadcast", "partial_allgather")):
            assert case.call(comm, parameter, out=parameter) is parameter
            check(parameter)
