"""Check and time the cuda or rocm backend on this host's GPUs. It needs CuPy and PyTorch for them.

    python benchmarks/gpu.py [--backend rocm] [--full] [--reports FOLDER]

It starts its own ranks, in each layout that the host allows. The exit status is 1 if a check
fails, 3 if a GPU or a library is missing, and 4 if only a speed target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import mpicoll
from mpicoll import cli, runtime
from mpicoll.commands.commandline import ExitStatus
from mpicoll.commands.timing import Contender, Schedule, race
from mpicoll.kernels import registry
from mpicoll.runtime import launch

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)
TARGET_FROM = 4 * MIB
TARGETS = {
    "float32": [("exact", "torch", 1.25), ("vendor", "torch", 1.05)],
    "bfloat16": [("exact", "vendor", 1.0)],
    "float16": [("exact", "vendor", 1.0)],
}
"""From that size, the first may take so many times as long as the second."""
SCHEDULE = Schedule(repeats=9, repeat_seconds=0.01)
FINISH = "gpu.synchronize()"
ORDERS = ("exact", "vendor")
LIBRARIES = ("cupy", "torch")


class Layout(NamedTuple):
    title: str
    ranks: int
    gpus: int
    staged: bool
    """Whether a float32 sum has to go through the host."""


LAYOUTS = {
    "alone": Layout("1 rank", 1, 1, False),
    "shared": Layout("2 ranks sharing a GPU, through NCCL", 2, 1, False),
    "staged": Layout("2 ranks sharing a GPU, staged", 2, 1, True),
    "apart": Layout("2 ranks with a GPU each", 2, 2, False),
}


def conform(name, library, order, options):
    """Run the conformance suite, and check that it went by the layout's path."""
    report = options.reports / f"{name}-{library}-{order}.json"
    report.unlink(missing_ok=True)
    words = ["conformance", f"--backend={options.backend}", f"--arrays={library}"]
    words += [f"--json-file={report}", *(f"--case={each}" for each in options.case)]
    if status := start_ranks(name, words + ["--full"] * options.full, order):
        return status
    cases = json.loads(report.read_text())["cases"]
    sums = {
        case["path"]
        for case in cases
        if (case["dtype"], case["op"]) == ("float32", "sum") and "scan" not in case["call"]
    }
    print(f"cases by path: {dict(Counter(case['path'] for case in cases))}")
    if any((path == "staged") != LAYOUTS[name].staged for path in sums):
        print(f"FAILED: float32 sums ran {', '.join(sums)}")
        return ExitStatus.FAILED
    return ExitStatus.OK


def start_ranks(name, words, order="exact"):
    layout, mpiexec = LAYOUTS[name], launch.find_mpiexec()
    env = launch.launch_environment(mpiexec)
    visible = env.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[: layout.gpus])
    env |= {"NCCL_SOCKET_IFNAME": "lo", "MPICOLL_DEVICE_ORDER": order}
    for variable in ("NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"):
        env.pop(variable, None)
    command = [mpiexec, "-n", str(layout.ranks), sys.executable, __file__, "--rank", name, *words]
    status = subprocess.run(command, env=env, stdin=subprocess.DEVNULL).returncode
    return ExitStatus(status) if status in list(ExitStatus) else ExitStatus.FAILED


def run_rank(name, *words):
    if name == "shared":  # NCCL takes two ranks on one GPU only if it thinks them on two hosts.
        os.environ["NCCL_HOSTID"] = f"mpicoll-{runtime.start_mpi().COMM_WORLD.rank}"
    if words[0] == "conformance":
        return cli.main(words)
    return time_allreduce(LAYOUTS[name], words[1], int(words[2]))


def time_allreduce(layout, backend, largest):
    import torch
    import torch.distributed as dist

    world = mpicoll.init()
    say = partial(print, flush=True) if world.rank == 0 else lambda text: None
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        say(f"PyTorch {torch.__version__} has no GPU or no NCCL; install its build for GPUs")
        return ExitStatus.UNAVAILABLE
    device = torch.device("cuda", world.rank % layout.gpus)
    torch.cuda.set_device(device.index)

    def is_right(reduce, x):
        def part(rank):  # Small integers, whose sums are exact in every dtype.
            period = ((torch.arange(61) + rank) % 61).to(x.dtype)
            return period.repeat(len(x) // 61 + 1)[: len(x)]

        reduce(x.copy_(part(world.rank)))
        right = torch.equal(part(0).copy_(x), sum(map(part, range(world.size))))
        x.copy_(torch.zeros(1))
        return all(world.allgather_object(right))

    def microseconds(reducers, x):
        contenders = [
            Contender("reduce(x)", {"reduce": each, "x": x, "gpu": torch.cuda}, finish=FINISH)
            for each in reducers.values()
        ]
        seconds = race(world, contenders, SCHEDULE)
        return {name: each * 1e6 for name, each in zip(reducers, seconds, strict=True)}

    status = ExitStatus.OK
    with ExitStack() as stack:
        rings = {order: world.dup(backend=backend, device_order=order) for order in ORDERS}
        reducers = {order: partial(in_place, stack.enter_context(rings[order])) for order in ORDERS}
        if not layout.staged:
            folder = world.broadcast_object(stack.enter_context(tempfile.TemporaryDirectory()))
            store = f"file://{folder}/store"
            dist.init_process_group("nccl", store, rank=world.rank, world_size=world.size)
            reducers["torch"] = dist.all_reduce
        release = vendor_of(backend).release_name()
        say(f"{torch.cuda.get_device_name()}, {release}, {torch.__version__}")
        (agreement,) = race(world, [Contender(world.barrier)], SCHEDULE)
        say(f"the agreement on the host alone: {agreement * 1e6:.1f} µs")
        say("dtype           bytes  exact   vendor  " + "".join(f"{n:>9} µs" for n in reducers))
        for dtype, targets in TARGETS.items():
            for nbytes in (each for each in SIZES if each <= largest):
                kind = getattr(torch, dtype)
                x = torch.empty(nbytes // kind.itemsize, dtype=kind, device=device)
                line = f"{dtype:9}{nbytes:12}  "
                line += "".join(f"{ring.explain('allreduce', x).path:8}" for ring in rings.values())
                if not all(is_right(reduce, x) for reduce in reducers.values()):
                    say(f"{line}  WRONG")
                    status = ExitStatus.FAILED
                    continue
                times = microseconds(reducers, x)
                line += "".join(f"{each:12.1f}" for each in times.values())
                # On one rank NCCL has nothing to do, which leaves only the cost of the call.
                counts = nbytes >= TARGET_FROM and world.size > 1 and not layout.staged
                for ours, theirs, target in targets if counts else ():
                    ratio = times[ours] / times[theirs]
                    line += f"  {ours}/{theirs} {ratio:.2f}, target {target}"
                    line += " MISSED" * (ratio > target)
                    status = status or ExitStatus.TOO_SLOW * (ratio > target)
                say(line)
        if dist.is_initialized():
            dist.destroy_process_group()
        world.barrier()
    return status


def in_place(ring, x):
    return ring.allreduce(x, out=x)


def vendor_of(backend):
    return registry.load(backend).vendor.load()


def count_gpus(backend):
    """Also checks that all else is there."""
    if launcher := launch.started_by():
        raise mpicoll.UnavailableError(f"it starts its own ranks, so run it without {launcher}")
    count = vendor_of(backend).count
    if missing := [name for name in LIBRARIES if name not in sys.modules and not find_spec(name)]:
        raise mpicoll.UnavailableError(f"install {' and '.join(missing)}, in a build for {backend}")
    launch.find_mpiexec()
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=("cuda", "rocm"), default="cuda")
    parser.add_argument("--full", action="store_true", help="the wider conformance run")
    parser.add_argument("--case", action="append", default=[], help="only these conformance cases")
    parser.add_argument("--largest", type=int, default=max(SIZES), help="bytes to time at most")
    parser.add_argument("--reports", type=Path, default="build/gpu", help="folder for the JSON")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    try:
        gpus = count_gpus(options.backend)
    except mpicoll.UnavailableError as error:
        print(f"gpu.py cannot run: {error}", file=sys.stderr)
        return ExitStatus.UNAVAILABLE

    options.reports.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name, layout in LAYOUTS.items():
        if layout.gpus > gpus or (name, options.backend) == ("shared", "rocm"):
            continue
        steps = {
            f"{library} conformance, {order} order": partial(conform, name, library, order, options)
            for library in LIBRARIES
            for order in (ORDERS[:1] if layout.staged or layout.ranks == 1 else ORDERS)
        }
        words = ["time", options.backend, str(options.largest)]
        for label, step in (steps | {"timing": partial(start_ranks, name, words)}).items():
            print(f"\n== {layout.title}: {label}")
            outcomes[f"{layout.title}: {label}"] = step()
    print()
    for label, status in outcomes.items():
        print(f"{status.name:12}{label}")
    return min(filter(None, outcomes.values()), default=ExitStatus.OK)


if __name__ == "__main__":
    sys.exit(run_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main())
