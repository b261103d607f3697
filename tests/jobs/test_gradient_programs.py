"""Whole programs on mpicoll.paddle and mpicoll.jax: the example, exits and the benchmarks."""

import importlib.util
import re

import pytest


def require(package):
    if importlib.util.find_spec(package) is None:  # Only the ranks need to import it.
        pytest.importorskip(package)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "ranks"), [("eager", 3), ("to_static", 2), ("full_graph", 3)])
def test_the_paddle_example_equals_one_process(run_ranks, mode, ranks):
    require("paddle")
    job = run_ranks(ranks, "examples/paddle_tensor_parallel.py", mode, timeout=180)
    assert job.returncode == 0, job.stderr
    assert job.stdout.strip().endswith("as in one process")


UNFINISHED = """
import jax, mpicoll, mpicoll.jax
comm = mpicoll.init(timeout=60)
loop = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: mpicoll.jax.allreduce(x, "max"), x))
slow = jax.jit(lambda a: jax.numpy.linalg.matrix_power(a, 64)[0, 0])
show = jax.jit(lambda x: jax.debug.print("reached {}", x, ordered=True))
for _ in range(2):
    show(loop(slow(jax.numpy.eye(500)) * comm.rank))
"""


@pytest.mark.slow
def test_a_program_may_end_while_jax_still_runs_its_calls(run_ranks):
    require("jax")
    job = run_ranks(2, "-c", UNFINISHED, timeout=180)
    assert (job.returncode, job.stdout.count("reached 1.0")) == (0, 4), job.stderr
    assert "Error" not in job.stderr


FUNNELED = """
import jax, mpicoll, mpicoll.jax, pytest
mpicoll.init()
assert mpicoll.jax.allreduce(1) == 2
with pytest.raises(mpicoll.UnavailableError, match="MPI_THREAD_MULTIPLE"):
    jax.jit(mpicoll.jax.allreduce)(1)
"""


@pytest.mark.slow
def test_compiled_jax_calls_need_mpi_with_threads(run_ranks):
    require("jax")
    job = run_ranks(2, "-c", FUNNELED, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"}, timeout=120)
    assert job.returncode == 0, job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("script", "rows"), [("paddle_vs_gloo", 1), ("jax_vs_mpi4jax", 2)])
def test_the_benchmark_runs(run_ranks, script, rows):
    require(script.partition("_")[0])
    job = run_ranks(2, f"benchmarks/{script}.py", "--quick", timeout=180)
    assert job.returncode == 0, job.stderr
    assert len(re.findall(r"^\| \d+ \| \d", job.stdout, re.M)) == rows
