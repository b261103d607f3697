"""Operators take each framework's tensors, and give them back."""

import importlib.util

import pytest

SCRIPT = """
import numpy as np, mpicoll, {framework}
from tests.operator_cases import check_converted

convert = {convert}
mutable = "{framework}" != "jax"
kind = type(convert(np.ones(1)))

def restore(tensor):
    assert type(tensor) is kind, type(tensor)
    return np.from_dlpack(tensor)

check_converted(mpicoll.init(timeout=60), convert, restore, ["float16", "float32"], mutable)
"""


@pytest.mark.parametrize(
    ("framework", "convert"),
    [("torch", "torch.tensor"), ("paddle", "paddle.to_tensor"), ("jax", "jax.numpy.array")],
)
def test_results_come_in_the_callers_type(run_ranks, framework, convert):
    if importlib.util.find_spec(framework) is None:  # Only the ranks need to import it.
        pytest.importorskip(framework)
    job = run_ranks(2, "-c", SCRIPT.format(framework=framework, convert=convert), timeout=120)
    assert job.returncode == 0, job.stderr
