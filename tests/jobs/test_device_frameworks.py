"""The real Paddle and the real PyTorch, with the stand-in MLU plugged in as their device."""

import pytest

from tests import standins
from tests.jobs.test_devices import COMMAND, SOME_CASES, conform, paths

pytestmark = pytest.mark.slow

START = """
import numpy as np, pytest, mpicoll
from tests import standins
from tests.ranks.checks import assert_same, everyone, expected

comm, controls = mpicoll.init(timeout=60), standins.controls("mlu")
device = f"mlu:{comm.rank}"
"""
WITH_TORCH = "import torch\nfrom tests.standins import frameworks, torch_mlu\ntorch_mlu.install()\n"

PADDLE = """
import paddle
paddle.device.set_device(device)

def check(result, wanted):
    assert result.place.custom_device_id() == comm.rank
    assert_same(result.numpy(), wanted)

inputs = everyone(comm, (6, 50), "float32")
x = paddle.to_tensor(inputs[comm.rank])
check(comm.allreduce(x), expected(comm, "allreduce", inputs))
assert str(comm.explain("allreduce", x)) == (
    "mlu (native): CNCL exchanges the blocks, and paddle's kernels fold them"
)
check(comm.allreduce(x, "avg", async_op=True).wait(), expected(comm, "allreduce", inputs, op="avg"))
for dtype, op in [("float16", "sum"), ("float64", "min")]:
    others = everyone(comm, (90,), dtype)
    y = paddle.to_tensor(others[comm.rank])
    assert comm.explain("allreduce", y, op=op).path == "native"
    check(comm.allreduce(y, op), expected(comm, "allreduce", others, op=op))
check(comm.allgather(x[:, ::2]), expected(comm, "allgather", [each[:, ::2] for each in inputs]))
with paddle.amp.auto_cast(level="O2", custom_white_list=["elementwise_add", "add"]):
    total = comm.allreduce(x)
check(total, expected(comm, "allreduce", inputs))

# The call goes on the queue behind Paddle's current stream.
with paddle.device.stream_guard(stream := paddle.device.Stream(device)):
    ring = comm.dup(backend="mlu")
    memory, ones = ring.memory("paddle"), paddle.to_tensor(np.ones(4, "int32"))
    controls.stall(memory)
    total = ring.allreduce(ones)
    assert not (end := stream.record_event()).query()  # Paddle waits for an event that it frees.
    controls.stall(memory, False)
    check(total, np.full(4, comm.size, "int32"))

rows = [each[: 2 * rank] for rank, each in enumerate(inputs)]
check(comm.allgatherv(paddle.to_tensor(rows[comm.rank])), np.concatenate(rows))
"""

TORCH = """
def check(result, wanted):
    assert result.device == torch.device(device)
    assert_same(result.cpu().numpy(), wanted)

inputs = everyone(comm, (6, 50), "float32")
x = torch.from_numpy(inputs[comm.rank]).to(device)
check(comm.allreduce(x), expected(comm, "allreduce", inputs))
assert comm.explain("allreduce", x).path == "native"
with frameworks.Stream():
    work = comm.allreduce(x.T, "avg", async_op=True)
    check(work.wait(), expected(comm, "allreduce", [each.T for each in inputs], op="avg"))
with comm.dup(device_order="vendor") as ring:
    halves = [np.full(9, rank + 0.5, "float16") for rank in range(comm.size)]
    half = torch.from_numpy(halves[comm.rank]).to(device)
    check(ring.allreduce(half), sum(halves))
    before = controls.calls("bytes to the host")
    ring.allreduce(half[1::2], out=half[:-1:2])
    assert controls.calls("bytes to the host") == before

for dtype in (torch.float64, torch.complex128):
    with pytest.raises(TypeError, match=f"does not keep .* in {dtype.itemsize} bytes on mlu"):
        comm.allgather(torch.ones(4, dtype=dtype).to(device))
check(comm.allreduce(torch.tensor([1 << 40]).to(device)), np.array([comm.size << 40]))
# Nor does a result come in such a tensor.
thirds = np.arange(4) / 3
comm.send(thirds, comm.rank)
received = comm.recv(comm.rank, like=x)
assert not isinstance(received, torch.Tensor)
assert_same(received.memory.to_host(received), thirds)
"""


def test_paddle_tensors_on_a_custom_device(run_ranks):
    job = run_ranks(2, "-c", START + PADDLE, env=standins.paddle_environment(), timeout=120)
    assert job.returncode == 0, job.stderr


def test_pytorch_tensors_on_an_out_of_tree_device(run_ranks):
    pytest.importorskip("torch")
    program = START + WITH_TORCH + TORCH
    job = run_ranks(2, "-c", program, env=standins.environment("mlu"), timeout=120)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("library", ["paddle", "torch"])
def test_every_dtype_and_reduction_passes(run_ranks, library):
    pytest.importorskip("torch")
    program = WITH_TORCH * (library == "torch") + "from mpicoll import cli; cli.main()"
    env = standins.paddle_environment() if library == "paddle" else standins.environment("mlu")
    words = (*COMMAND[2:], "--backend=mlu", "--arrays", library, *SOME_CASES)
    cases = conform(run_ranks, 3, "-c", program, *words, env=env)
    sums = [case for case in cases if (case["dtype"], case["op"]) == ("float32", "sum")]
    assert paths(sums) == {"native"}
