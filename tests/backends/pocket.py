"""A plug-in for a made-up device, with the optional `send` and `recv`, and a job that uses it."""

import numpy as np

import mpicoll
from mpicoll.backend import Backend, Memory


class PocketArray:
    """Not an ndarray, so that mpicoll has to go through its memory."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "nbytes", "flags", "ndim"):
            return getattr(self.inner, name)
        raise AttributeError(name)

    def __getitem__(self, index):
        return PocketArray(self.inner[index])

    def reshape(self, *shape):
        return PocketArray(self.inner.reshape(*shape))


class PocketMemory(Memory):
    def owns(self, value):
        return isinstance(value, PocketArray)

    def empty(self, shape, dtype):
        return PocketArray(np.empty(shape, dtype))

    def copy(self, target, source):
        np.copyto(target.inner, getattr(source, "inner", source))

    def from_host(self, array):
        return PocketArray(np.array(array, order="C"))

    def to_host(self, array):
        return array.inner


class Silent(Backend):
    device = "pocket"
    memory = PocketMemory()


class Pocket(Silent):
    calls = []  # noqa: RUF012

    def send(self, x, peer):
        assert x.ndim == 1 and x.flags.c_contiguous
        self.calls.append("send")
        self.group.transfer([(peer, x.inner)], [])

    def recv(self, out, peer):
        assert out.ndim == 1 and out.flags.c_contiguous
        self.calls.append("recv")
        self.group.transfer([], [(peer, out.inner)])


def main():
    from mpicoll.dispatch.device import messages

    messages.PATIENCE = 60
    world = mpicoll.init(timeout=60)
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    grids = [np.arange(200_000.0).reshape(400, 500) + rank for rank in range(world.size)]
    for name, path in (("pocket", "native"), ("silent", "staged")):
        with world.dup(backend=name) as comm:
            Pocket.calls.clear()
            x = Silent.memory.from_host(grids[comm.rank])
            assert comm.explain("send", x).path == path
            assert np.array_equal(comm.sendrecv(x, after, before).inner, grids[before])
            comm.sendrecv(x[:, ::2], after, before, tag=3, out=x[:, 1::2])
            assert np.array_equal(x.inner[:, 1::2], grids[before][:, ::2])
            assert np.array_equal(
                comm.sendrecv(x[0, ::2], after, before).inner, grids[before][0, ::2]
            )
            if comm.rank < 2:
                comm.recv(0, out=x) if comm.rank else comm.send(x, 1)
                assert np.array_equal(x.inner[:, ::2], grids[0][:, ::2])
            want = (4 + (comm.rank < 2)) * (path == "native")
            assert len(Pocket.calls) == want, Pocket.calls
