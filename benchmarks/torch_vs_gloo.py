"""Time torch.distributed on mpicoll beside Gloo, and what a tensor adds to an mpicoll call.

    mpiexec -n 2 python benchmarks/torch_vs_gloo.py [PART ...]

Both backends run in the same processes, in turns; Gloo uses the loopback interface. Each figure
is a median of the slower rank's times. The exit status is 4 if a target is missed.
"""

import argparse
import os
import statistics
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, pairwise
from operator import attrgetter

import numpy as np
import peer_kernels
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

import mpicoll.torch
from mpicoll.commands import timing
from mpicoll.dtypes import BFLOAT16

KIB, MIB = 1 << 10, 1 << 20
TARGETS = {8: 20, KIB: 20, 16 * KIB: 20, 64 * KIB: 20, MIB: None, 64 * MIB: 3}
DDP_TARGET, PEER_TARGET, MESSAGE_TARGET = 1.5, 2, 10
TENSOR_TARGET, BACKEND_TARGET = 0.4e-6, 0.7e-6


def race(world, calls, before=None, rounds=9):
    """The seconds of each of `calls`. With `before`, each is timed alone, after `before`."""
    options = {"before": before, "alone": True} if before else {}
    entrants = [timing.Contender(call, **options) for call in calls]
    return timing.race(world, entrants, timing.Schedule(rounds, repeat_seconds=0.01))


def race_singly(world, calls, before=None):
    """The median of single calls, which spares Gloo those in which a thread waits for a core."""
    entrants = [timing.Contender(call, before=before or tuple, alone=True) for call in calls]
    timing.race(world, entrants, timing.Schedule(7, repeat_seconds=0.005, spread=True))
    return [statistics.median(each.timing.singles) for each in entrants]


def versus(label, seconds, target=None):
    ours, gloo = seconds
    text = f"{label:50}{ours * 1e6:11.1f}{gloo * 1e6:11.1f}{gloo / ours:8.2f}x"
    return text + (f"  target {target}x" if target else ""), not target or gloo / ours >= target


def collectives(world, groups):
    """Sizes are those of the whole buffer: all-gather's output, reduce-scatter's input."""
    for name in ("all_reduce", "all_gather_single", "reduce_scatter_single"):
        for dtype in (torch.float32, torch.bfloat16):
            for nbytes, target in TARGETS.items():
                part = torch.zeros(max(nbytes // dtype.itemsize // world.size, 1), dtype=dtype)
                whole = part.repeat(world.size)
                tensors = {"all_reduce": (whole,), "all_gather_single": (whole, part)}
                arguments = tensors.get(name, (part, whole))
                calls = [partial(getattr(dist, name), *arguments, group=each) for each in groups]
                # An input that stayed in the peer's cache would flatter shared memory.
                rewrite = partial(arguments[-1].fill_, world.rank + 1)
                seconds = race_singly(world, calls, rewrite if nbytes >= 64 * KIB else None)
                rewrite()
                calls[0]()
                expected = world.size if name == "all_gather_single" else sum(range(world.size + 1))
                assert arguments[0][-1] == expected
                yield versus(f"{name} {str(dtype)[6:]} {nbytes} B", seconds, target)


def others(world, groups):
    for nbytes in (KIB, 4 * MIB):
        x, y = (torch.zeros(nbytes // 4 // world.size * world.size) for _ in range(2))
        parts, rows = list(y.chunk(world.size)), [len(x) // world.size] * world.size

        def roundtrip(group, x=x):
            for step in {0: (dist.send, dist.recv), 1: (dist.recv, dist.send)}.get(world.rank, ()):
                step(x, 1 - world.rank, group)

        def swap(group, x=x, y=y):
            after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
            for work in (dist.irecv(y, before, group), dist.isend(x, after, group)):
                work.wait()

        cases = {
            "all_reduce async": lambda group, x=x: dist.all_reduce(
                x, group=group, async_op=True
            ).wait(),
            "broadcast": partial(dist.broadcast, x, 0),
            "reduce": partial(dist.reduce, x, 0),
            "all_gather": partial(dist.all_gather, parts, x[: rows[0]]),
            "gather": partial(dist.gather, x[: rows[0]], None if world.rank else parts, 0),
            "scatter": partial(dist.scatter, x[: rows[0]], None if world.rank else parts, 0),
            "all_to_all_single": partial(dist.all_to_all_single, y, x),
            "all_to_all_single with splits": partial(dist.all_to_all_single, y, x, rows, rows),
            "send and recv, there and back": roundtrip,
            "irecv and isend": swap,
        }
        for label, call in cases.items():
            calls = [partial(call, group=each) for each in groups]
            rewrite = x.zero_ if nbytes >= 64 * KIB else None
            target = MESSAGE_TARGET if call is swap and nbytes == KIB else None
            yield versus(f"{label} {nbytes} B", race_singly(world, calls, rewrite), target)
    yield versus("barrier", race_singly(world, [partial(dist.barrier, each) for each in groups]))


class IdleGroup(dist.ProcessGroup):
    """A call on it costs only what PyTorch itself does."""

    def allreduce(self, tensors, opts):
        pass

    def broadcast(self, tensors, opts):
        pass

    def all_gather_single(self, output, input, opts):
        pass

    def reduce_scatter_single(self, output, input, opts):
        pass

    def barrier(self, opts):
        pass


def overhead(world, groups):
    """What the backend adds to PyTorch's part of a call and the communicator's."""
    idle, comm = IdleGroup(world.rank, world.size), groups[0].comm
    part, whole = torch.zeros(16), torch.zeros(16 * world.size)
    cases = {
        "all_reduce": (partial(dist.all_reduce, part), partial(comm.allreduce, part, out=part)),
        "broadcast": (
            partial(dist.broadcast, part, group_src=0),
            partial(comm.broadcast, part, out=part),
        ),
        "all_gather_single": (
            partial(dist.all_gather_single, whole, part),
            partial(comm.allgather, part, out=whole),
        ),
        "reduce_scatter_single": (
            partial(dist.reduce_scatter_single, part, whole),
            partial(comm.reduce_scatter, whole, out=part),
        ),
        "barrier": (dist.barrier, comm.barrier),
    }
    for label, (call, direct) in cases.items():
        calls = [partial(call, group=groups[0]), partial(call, group=idle), direct, tuple]
        total, theirs, ours, timer = race(world, calls)
        total, theirs, ours = (total - timer) * 1e6, (theirs - timer) * 1e6, (ours - timer) * 1e6
        added = total - theirs - ours
        text = (
            f"{label}: {total:.2f} µs, of which PyTorch {theirs:.2f}, the communicator {ours:.2f}"
        )
        text += f", the backend {added:.2f}  target {BACKEND_TARGET * 1e6:g} µs"
        yield text, added <= BACKEND_TARGET * 1e6


def peers(world, groups):
    """An allreduce in place, beside the kernels of peer_kernels.py."""
    if not (kernels := peer_kernels.load(world)):
        yield "peers: neither DeepSpeed nor vLLM can run here; see peer_kernels.py", True
        return
    names = ["comm.allreduce", "dist.all_reduce", *kernels]
    yield f"{'µs':24}{''.join(f'{name:>16}' for name in names)}   over the faster peer", True
    gains = []
    for dtype in (torch.float32, torch.bfloat16):
        for nbytes in (64, 8 * KIB, 256 * KIB, 4 * MIB, 32 * MIB):
            x = torch.zeros(nbytes // dtype.itemsize, dtype=dtype)
            calls = [partial(world.allreduce, x, out=x), partial(dist.all_reduce, x)]
            calls += [partial(kernel, x) for kernel in kernels.values()]
            rewrite = partial(x.fill_, world.rank + 1)
            for call in calls:
                rewrite()
                call()
                assert x.eq(sum(range(world.size + 1))).all()
            x.zero_()
            seconds = race(world, calls, rewrite if nbytes >= 64 * KIB else None)
            gains.append(min(seconds[2:]) / seconds[0])
            times = "".join(f"{each * 1e6:16.1f}" for each in seconds)
            yield f"{f'{str(dtype)[6:]} {nbytes} B':24}{times}{gains[-1]:8.2f}x", True
    mean = statistics.geometric_mean(gains)
    yield f"geometric mean {mean:.2f}x  target {PEER_TARGET}x", mean >= PEER_TARGET


class NeuMF(nn.Module):
    """Neural collaborative filtering, sized for MovieLens-20M: 32 million parameters."""

    COUNTS = (138_493, 26_744)  # users and items

    def __init__(self):
        super().__init__()
        self.factors = nn.ModuleList(nn.Embedding(count, 64) for count in self.COUNTS)
        self.features = nn.ModuleList(nn.Embedding(count, 128) for count in self.COUNTS)
        layers = [(nn.Linear(*widths), nn.ReLU()) for widths in pairwise((256, 256, 128, 64))]
        self.tower = nn.Sequential(*chain(*layers))
        self.score = nn.Linear(128, 1)

    def forward(self, ids):
        user, item = (table(each) for table, each in zip(self.factors, ids, strict=True))
        features = [table(each) for table, each in zip(self.features, ids, strict=True)]
        return self.score(torch.cat([user * item, self.tower(torch.cat(features, 1))], 1))


def encoder():
    """The encoder of the original Transformer: 6 layers of width 512, 19 million parameters."""
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True), 6)


def ddp(world, groups):
    def stepper(make, x, group, hook=None):
        model = nn.parallel.DistributedDataParallel(
            make(), process_group=group, gradient_as_bucket_view=True
        )
        if hook:
            model.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step

    torch.manual_seed(world.rank)
    ratings = [torch.randint(count, (1024,)) for count in NeuMF.COUNTS]
    for label, make, x, target in [
        ("NeuMF, 1024 ratings", NeuMF, ratings, DDP_TARGET),
        ("Transformer encoder, 8 tokens", encoder, torch.randn(1, 8, 512), None),
        ("Transformer encoder, 128 tokens", encoder, torch.randn(1, 128, 512), None),
    ]:
        steps = [*(stepper(make, x, group) for group in groups), stepper(make, x, None, noop_hook)]
        ours, gloo, silent = race(world, steps, rounds=15)
        yield versus(f"DDP step, {label} a rank", (ours, gloo), target)
        yield versus("  the limit: with no communication", (silent, gloo))


def tensors(world, groups):
    def added(label, calls, count=1):
        array, tensor = (seconds / count for seconds in race(world, calls))
        text = f"{label}: NumPy {array * 1e6:.2f} µs, a tensor adds {(tensor - array) * 1e6:.2f}"
        return f"{text}  target {TENSOR_TARGET * 1e6:g} µs", tensor - array <= TENSOR_TARGET

    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    cases = {
        "allreduce(x, out=x)": lambda x, y: world.allreduce(x, out=x),
        "allreduce(x, out=y)": lambda x, y: world.allreduce(x, out=y),
        "allreduce(x)": lambda x, y: world.allreduce(x),
        "allreduce(x, async_op=True)": lambda x, y: world.allreduce(x, async_op=True).wait(),
        "broadcast(x, out=x)": lambda x, y: world.broadcast(x, out=x),
        "allgatherv(x)": lambda x, y: world.allgatherv(x),
        "sendrecv(x, out=y)": lambda x, y: world.sendrecv(x, after, before, out=y),
    }
    for dtype, theirs in ((np.float32, torch.float32), (BFLOAT16, torch.bfloat16)):
        pairs = (
            [np.zeros(4, dtype), np.zeros(4, dtype)],
            [torch.zeros(4, dtype=theirs) for _ in "xy"],
        )
        for label, call in cases.items():
            yield added(f"{label} {np.dtype(dtype)}", [partial(call, *pair) for pair in pairs])
        strided = [partial(world.allreduce, x[::2]) for x, _ in pairs]
        yield added(f"allreduce(x[::2]) {np.dtype(dtype)}", strided)
        lists = [[x + x for _ in range(100)] for x, _ in pairs]
        fused = [partial(world.allreduce_many, xs, out=xs) for xs in lists]
        yield added(f"allreduce_many(xs, out=xs) {np.dtype(dtype)}, each of 100", fused, 100)


def other_frameworks(world, groups):
    makers = {"paddle": "zeros", "jax": "numpy.zeros"}
    for name in filter(find_spec, makers):
        x = attrgetter(makers[name])(import_module(name))([4], "float32")
        arrays = [np.zeros(4, np.float32), x]
        for label, out in (("allreduce(x, out=array)", arrays[0]), ("allreduce(x)", None)):
            array, tensor = race(world, [partial(world.allreduce, x, out=out) for x in arrays])
            yield f"{label}: a {name} tensor adds {(tensor - array) * 1e6:.2f} µs", True


def main():
    every = collectives, others, overhead, peers, ddp, tensors, other_frameworks
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(parts)}")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("mpicoll", init_method="mpicoll://")
    world, groups = mpicoll.get_comm(), (dist.group.WORLD, dist.new_group(backend="gloo"))
    if world.local_size < world.size or world.size < 2:
        parser.error("start it on two or more ranks of one host")
    say = partial(print, flush=True) if world.rank == 0 else lambda text: None
    say(f"{f'{world.size} ranks, torch {torch.__version__}':50}{'mpicoll µs':>11}{'Gloo µs':>11}")
    missed = 0
    for name in chosen:
        for text, is_met in parts[name](world, groups):
            missed += not is_met
            say(text + ("" if is_met else "  MISSED"))
    dist.destroy_process_group()
    return 4 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
