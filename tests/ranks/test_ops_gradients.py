"""Each declared gradient, against the change in a loss that all ranks' outputs make together."""

import numpy as np
import pytest

from mpicoll import ops
from tests.operator_cases import CASES, data


def gradient_of(case):
    operator = ops.OPERATORS[case.name]
    return operator.gradient(operator.bind(**case.attrs(0, 1)))


DIFFERENTIABLE = [case for case in CASES if gradient_of(case)]
# Under model parallelism, copies of one value on all ranks count as that one value.
COPIED_INPUT = {"c_identity", "c_split"}
COPIED_OUTPUT = {"mp_allreduce_sum", "c_allreduce_sum-mp", "c_concat"}
COPIED_OUTPUT |= {"c_softmax_with_cross_entropy"}


def test_every_gradient_has_a_case():
    assert {case.name for case in DIFFERENTIABLE} == set(filter(ops.gradient_of, ops.OPERATORS))


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradient_equals_finite_differences(comm, case):
    operator, gradient = ops.OPERATORS[case.name], gradient_of(case)
    input_rank = 0 if str(case) in COPIED_INPUT else comm.rank
    output_rank = 0 if str(case) in COPIED_OUTPUT else comm.rank
    x, *others = case.inputs(input_rank, comm.size, "float64")

    def forward(x):
        results = case.call(comm, x, *others)
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(operator.outputs, results, strict=True))

    def over_ranks(first, second, holder):
        counts = first is not None and holder == comm.rank
        return comm.allreduce(float(np.vdot(first, second)) if counts else 0.0)

    outputs = forward(x)
    y = outputs[gradient.output]
    dy = None if y is None else data(y.shape, "float64", output_rank, seed=7)
    saved = operator.bind(x, *others, **case.attributes(comm)) | outputs
    dx = ops.OPERATORS[gradient.operator].function(**gradient.arguments(saved, dy))
    assert dx is None or dx.shape == x.shape
    for seed in (8, 9):
        step = 1e-6 * data(x.shape, "float64", input_rank, seed)
        above, below = (
            over_ranks(forward(moved)[gradient.output], dy, output_rank)
            for moved in (x + step, x - step)
        )
        assert over_ranks(dx, step, input_rank) == pytest.approx((above - below) / 2, rel=1e-5)
