"""A float32 allreduce inside jax.jit: mpicoll.jax beside mpi4jax, and beside mpi4py in io_callback.

    mpiexec -n 2 python benchmarks/jax_vs_mpi4jax.py

mpi4jax is left out if it is not installed.
"""

from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean

import click
import jax
import numpy as np
from jax.experimental import io_callback

import mpicoll
import mpicoll.jax
from mpicoll.commands.timing import Contender, Schedule, race

SIZES = [8 << shift for shift in range(24)]
BYTES_A_LOOP, MOST_CALLS = 32 << 20, 1000


def libraries():
    from mpi4py import MPI

    def on_host(x):
        MPI.COMM_WORLD.Allreduce(np.asarray(x), total := np.empty(x.shape, x.dtype))
        return total

    found = {"mpicoll": mpicoll.jax.allreduce}
    if find_spec("mpi4jax"):
        import mpi4jax

        found["mpi4jax"] = partial(mpi4jax.allreduce, op=MPI.SUM)
    return found | {"io_callback": lambda x: io_callback(on_host, x, x, ordered=True)}


def contender(allreduce, x, calls):
    """Two calls a turn of the loop spare XLA a copy of what it carries."""
    turns = jax.jit(partial(jax.lax.fori_loop, 0, calls // 2, lambda _, x: allreduce(allreduce(x))))
    function = jax.jit(allreduce) if calls == 1 else turns
    return Contender(lambda: function(x).block_until_ready())


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Time two sizes, briefly.")
@click.option("--alone", is_flag=True, help="Time one call in each run of a jitted function.")
def main(quick, alone):
    comm = mpicoll.init()
    say = print if comm.rank == 0 else lambda *_: None
    calls_of = libraries()
    peers, ratios = list(calls_of)[1:], []
    headings = ["bytes", *(f"{name}, µs" for name in calls_of), *(f"against {p}" for p in peers)]
    say(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for size in SIZES[:11:10] if quick else SIZES:
        x = jax.numpy.zeros(size // 4, "float32").block_until_ready()
        calls = 1 if alone else max(2, min(BYTES_A_LOOP // size, 10 if quick else MOST_CALLS))
        contenders = [contender(allreduce, x, calls) for allreduce in calls_of.values()]
        seconds = race(
            comm,
            contenders,
            Schedule(5, calls=10 if size * calls < 1 << 20 and alone else 1, warmup=2),
        )
        ratios.append([each / seconds[0] for each in seconds[1:]])
        cells = [*(each / calls * 1e6 for each in seconds), *ratios[-1]]
        say(f"| {size} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")
    for peer, column in zip(peers, zip(*ratios, strict=True), strict=True):
        say(f"\nGeometric mean: {geometric_mean(column):.2f} times as fast as {peer}.")


if __name__ == "__main__":
    main()
