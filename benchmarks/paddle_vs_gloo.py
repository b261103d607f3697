"""A data-parallel step in Paddle: mpicoll.paddle.DataParallel beside Paddle's own, on Gloo.

    mpiexec -n 2 python benchmarks/paddle_vs_gloo.py

Communication is what a step takes beyond the same step of the bare model. One host only.
"""

import os
import socket

import click
import paddle

import mpicoll
import mpicoll.paddle
from mpicoll.commands.timing import Contender, Schedule, race

MODELS = [(4, 64), (50, 128), (8, 512), (6, 2048)]
"""Layers, and their width."""


def start_gloo(comm):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoints = comm.allgather_object(f"127.0.0.1:{probe.getsockname()[1]}")
    os.environ.update(
        PADDLE_DISTRI_BACKEND="gloo",
        GLOO_SOCKET_IFNAME="lo",
        PADDLE_TRAINER_ID=str(comm.rank),
        PADDLE_TRAINERS_NUM=str(comm.size),
        PADDLE_CURRENT_ENDPOINT=endpoints[comm.rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_MASTER=endpoints[0],
    )
    paddle.distributed.init_parallel_env()


def contender(wrap, layers, width):
    model = wrap(paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(layers))))
    x = paddle.rand([8, width])
    return Contender(lambda: model(x).sum().backward(), before=model.clear_gradients, alone=True)


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Time only the smallest model.")
def main(quick):
    comm = mpicoll.init()
    start_gloo(comm)
    say = print if comm.rank == 0 else lambda *_: None
    say("| tensors | MB | bare step, ms | mpicoll adds | Gloo adds | ratio |\n" + "|---" * 6 + "|")
    for layers, width in MODELS[:1] if quick else MODELS:
        wrappers = [lambda model: model, mpicoll.paddle.DataParallel, paddle.DataParallel]
        contenders = [contender(wrap, layers, width) for wrap in wrappers]
        bare, *steps = race(comm, contenders, Schedule(15, repeat_seconds=0.02))
        ours, gloo = (step - bare for step in steps)
        times = " | ".join(f"{1e3 * each:.2f}" for each in (bare, ours, gloo))
        megabytes = 4e-6 * layers * width * (width + 1)
        say(f"| {2 * layers} | {megabytes:.2f} | {times} | {gloo / ours:.1f} |")


if __name__ == "__main__":
    main()
