"""Check and time the cuda backend on this host's NVIDIA GPUs. It needs CuPy and PyTorch for CUDA.

    python benchmarks/gpu.py [--full] [--reports FOLDER]

It starts its own ranks, in each layout that the host allows. The exit status is 1 if a check
fails, 3 if a GPU or a library is missing, and 4 if only the speed target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import mpicoll
from mpicoll import cli, runtime
from mpicoll.commands.commandline import ExitStatus
from mpicoll.kernels.device.cuda import Nccl
from mpicoll.runtime import launch

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)
TARGET_FROM, TARGET = 4 * MIB, 1.05
"""From this size, float32 may take so many times as long as in torch.distributed."""
CALLS_IN_A_ROW = 10
LIBRARIES = ("cupy", "torch")


class Layout(NamedTuple):
    title: str
    ranks: int
    gpus: int
    path: str
    """The one that a float32 sum must take."""


LAYOUTS = {
    "alone": Layout("1 rank", 1, 1, "native"),
    "shared": Layout("2 ranks sharing a GPU, through NCCL", 2, 1, "native"),
    "staged": Layout("2 ranks sharing a GPU, staged", 2, 1, "staged"),
    "apart": Layout("2 ranks with a GPU each", 2, 2, "native"),
}


def conform(name, library, options):
    """Run the conformance suite, and check that it went by the layout's path."""
    report = options.reports / f"{name}-{library}.json"
    report.unlink(missing_ok=True)
    words = ["conformance", "--backend=cuda", f"--arrays={library}", f"--json-file={report}"]
    words += ["--full"] * options.full + [f"--case={each}" for each in options.case]
    if status := start_ranks(name, words):
        return status
    cases = json.loads(report.read_text())["cases"]
    sums = {case["path"] for case in cases if (case["dtype"], case["op"]) == ("float32", "sum")}
    print(f"cases by path: {dict(Counter(case['path'] for case in cases))}")
    if sums - {LAYOUTS[name].path}:
        print(f"FAILED: float32 sums ran {', '.join(sums)}, not {LAYOUTS[name].path}")
        return ExitStatus.FAILED
    return ExitStatus.OK


def start_ranks(name, words):
    layout, mpiexec = LAYOUTS[name], launch.find_mpiexec()
    env = launch.launch_environment(mpiexec)
    visible = env.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    env["CUDA_VISIBLE_DEVICES"] = ",".join(visible[: layout.gpus])
    env["NCCL_SOCKET_IFNAME"] = "lo"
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
    return time_allreduce(LAYOUTS[name], int(words[1]))


def time_allreduce(layout, largest):
    import torch
    import torch.distributed as dist
    from torch_vs_gloo import race

    world = mpicoll.init()
    say = partial(print, flush=True) if world.rank == 0 else lambda text: None
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        say(f"PyTorch {torch.__version__} has no GPU or no NCCL; install its build for CUDA")
        return ExitStatus.UNAVAILABLE
    device = torch.device("cuda", world.rank % layout.gpus)
    torch.cuda.set_device(device.index)

    def is_right(reduce, x):
        def part(rank):  # Small integers, whose sums are exact in every dtype.
            return ((torch.arange(len(x)) + rank) % 61).to(x.dtype)

        reduce(x.copy_(part(world.rank)))
        right = torch.equal(part(0).copy_(x), sum(map(part, range(world.size))))
        x.copy_(torch.zeros(1))
        return all(world.allgather_object(right))

    def in_a_row(reduce, x):
        for _ in range(CALLS_IN_A_ROW):
            reduce(x)
        torch.cuda.synchronize()

    status = ExitStatus.OK
    with tempfile.TemporaryDirectory() as own, world.dup(backend="cuda") as ring:
        reducers = [lambda x: ring.allreduce(x, out=x)]
        if layout.path == "native":
            store = f"file://{world.broadcast_object(own)}/store"
            dist.init_process_group("nccl", store, rank=world.rank, world_size=world.size)
            reducers.append(dist.all_reduce)
        say(f"{torch.cuda.get_device_name()}, {Nccl.load().release_name()}, {torch.__version__}")
        say(f"the agreement on the host alone: {race(world, [world.barrier])[0] * 1e6:.1f} µs")
        say("dtype           bytes  path      mpicoll µs    torch µs    added µs   ratio")
        for dtype in ("float32", "bfloat16", "float16"):
            for nbytes in (each for each in SIZES if each <= largest):
                kind = getattr(torch, dtype)
                x = torch.empty(nbytes // kind.itemsize, dtype=kind, device=device)
                line = f"{dtype:9}{nbytes:12}  {ring.explain('allreduce', x).path:8}"
                if not all(is_right(reduce, x) for reduce in reducers):
                    say(f"{line}  WRONG")
                    status = ExitStatus.FAILED
                    continue
                seconds = race(world, [partial(in_a_row, reduce, x) for reduce in reducers])
                ours, *others = (each * 1e6 / CALLS_IN_A_ROW for each in seconds)
                line += f"{ours:12.1f}"
                for theirs in others:
                    line += f"{theirs:12.1f}{ours - theirs:12.1f}{ours / theirs:8.2f}"
                    # On one rank NCCL has nothing to do, which leaves only the cost of the call.
                    if dtype == "float32" and nbytes >= TARGET_FROM and world.size > 1:
                        line += f"  target {TARGET}" + "  MISSED" * (ours > TARGET * theirs)
                        status = status or ExitStatus.TOO_SLOW * (ours > TARGET * theirs)
                say(line)
        if dist.is_initialized():
            dist.destroy_process_group()
        world.barrier()
    return status


def count_gpus():
    """Also checks that all else is there."""
    if launcher := launch.started_by():
        raise mpicoll.UnavailableError(f"it starts its own ranks, so run it without {launcher}")
    count = Nccl.load().count
    if missing := [name for name in LIBRARIES if name not in sys.modules and not find_spec(name)]:
        raise mpicoll.UnavailableError(f"install {' and '.join(missing)}, in a build for CUDA")
    launch.find_mpiexec()
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="the wider conformance run")
    parser.add_argument("--case", action="append", default=[], help="only these conformance cases")
    parser.add_argument("--largest", type=int, default=max(SIZES), help="bytes to time at most")
    parser.add_argument("--reports", type=Path, default="build/gpu", help="folder for the JSON")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    try:
        gpus = count_gpus()
    except mpicoll.UnavailableError as error:
        print(f"gpu.py cannot run: {error}", file=sys.stderr)
        return ExitStatus.UNAVAILABLE

    options.reports.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name, layout in LAYOUTS.items():
        steps = {f"{each} conformance": partial(conform, name, each, options) for each in LIBRARIES}
        steps["timing"] = partial(start_ranks, name, ["time", str(options.largest)])
        for label, step in steps.items() if layout.gpus <= gpus else ():
            print(f"\n== {layout.title}: {label}")
            outcomes[f"{layout.title}: {label}"] = step()
    print()
    for label, status in outcomes.items():
        print(f"{status.name:12}{label}")
    return min(filter(None, outcomes.values()), default=ExitStatus.OK)


if __name__ == "__main__":
    sys.exit(run_rank(*sys.argv[2:]) if sys.argv[1:2] == ["--rank"] else main())
