"""Rings on the stand-in devices. A test module imports the fixtures that it uses."""

from functools import cache, partial

import pytest

from tests import standins
from tests.standins import frameworks


def _ring_on(vendor, world, **settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in standins.environment(vendor).items():
            patch.setenv(name, value)
        patch.setenv("STANDIN_HOST", str(world.hosts.index(world.hosts[world.rank])))
        with world.dup(backend=vendor, **settings) as ring:
            ring.vendor, ring.controls = vendor, standins.controls(vendor)
            yield ring


@pytest.fixture(scope="module", params=standins.VENDORS)
def device_comm(request, world):
    """A ring in each vendor's order, with `.vendor` and `.controls`. See `.memory()`."""
    yield from _ring_on(request.param, world, device_order="vendor")


@pytest.fixture(scope="module")
def pretence():
    """Installs a library for the stand-in GPU. A ring remembers it, so it outlasts the ring."""
    with pytest.MonkeyPatch.context() as patch:
        yield cache(partial(frameworks.install, patch=patch))


@pytest.fixture(scope="module")
def cuda_comm(world, pretence):
    """The same with default settings, on one vendor. Do not use both in one module."""
    yield from _ring_on("cuda", world)


@pytest.fixture(params=["cupy", "torch"])
def library(request, cuda_comm, pretence):
    """The name of an array library that works on the stand-in GPU."""
    pretence(request.param)
    frameworks.current.ordinal = cuda_comm.memory().ordinal
    return request.param
