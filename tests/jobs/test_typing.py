"""What an editor or a type checker knows of the public calls."""

import pydoc
import re
import sys

import pytest

import mpicoll
from tests.harness.jobs import run

GOOD = """
from typing import Any, assert_type
import numpy as np
import numpy.typing as npt
import mpicoll
from mpicoll import Work

comm = mpicoll.init()
x: npt.NDArray[np.float32] = np.zeros(3, np.float32)
assert_type(comm.allreduce(x), npt.NDArray[np.float32])
assert_type(comm.allreduce(x, "max", async_op=True), Work[npt.NDArray[np.float32]])
assert_type(comm.allreduce(x, np.logaddexp, async_op=True).wait(), npt.NDArray[np.float32])
assert_type(comm.reduce(x, root=x.argmax()), npt.NDArray[np.float32] | None)
assert_type(comm.allreduce(1.5), float)
assert_type(comm.barrier(async_op=True), Work[None])
assert_type(comm.allgather_object("a"), list[str])
comm.allgather(comm.rank).tolist()
comm.broadcast(None).shape
rows, counts = comm.allgatherv(x, return_counts=True)
"""
BAD = [
    'comm.allreduce([1], "summ").wiat()',
    "comm.allreduce([1])",
    'comm.allreduce(x, "summ")',
    "comm.allreduce(x).wait()",
    "comm.allreduce(x, async_op=True).wiat()",
    "comm.gather(x, root=0.5)",
    "comm.gather(x).shape",
]


@pytest.mark.slow
def test_mypy_takes_good_calls_and_refuses_each_bad_one(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "program.py").write_text(GOOD + "\n".join(BAD))
    job = run([sys.executable, "-m", "mypy", "--follow-imports=silent", script], timeout=300)
    refused = {int(line) for line in re.findall(r"program\.py:(\d+): error", job.stdout)}
    first = GOOD.count("\n") + 1
    assert refused == set(range(first, first + len(BAD))), job.stdout


def test_help_shows_no_internals():
    page = pydoc.render_doc(mpicoll.Communicator, renderer=pydoc.plaintext)
    assert "allreduce(" in page
    assert not re.findall(r"\b(?:Engine|engine|dispatch|transport|kernels)\b", page)
