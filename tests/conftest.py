"""Fixtures that all tests share. The options and the driver are in tests/harness."""

import os

import pytest

import mpicoll
from tests.harness import jobs

pytest_plugins = ["tests.harness.plugin"]

os.environ["JAX_PLATFORMS"] = "cpu"  # Else a host with a GPU would make its arrays there.
HOST_BACKENDS = ["reference", "shm"]


@pytest.fixture(scope="session")
def run_ranks():
    """`run_ranks(n, *python_args, timeout=60, env=None, hosts=None)` -> CompletedProcess."""
    return jobs.run_ranks


@pytest.fixture(scope="session")
def world():
    """Ring 0, with default settings."""
    with mpicoll.init() as ring:
        yield ring


@pytest.fixture(scope="session")
def one_host(world):
    """Skips the test where the ranks span hosts."""
    if world.local_size < world.size:
        pytest.skip("the ranks span hosts")


@pytest.fixture(scope="session", params=HOST_BACKENDS)
def comm(request, world):
    """A ring of all ranks on each host backend. Tests share it: dup it to close or change it."""
    across_hosts = request.param == "shm" and world.local_size < world.size
    with world.dup(backend="twolevel" if across_hosts else request.param) as ring:
        yield ring


@pytest.fixture(scope="session")
def small_chunk_comm(comm):
    """Like `comm`, with chunks of 256 bytes so that small arrays cross every boundary."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPICOLL_CHUNK_BYTES", "256")
        ring = comm.dup()
    with ring:
        yield ring
