"""What each operator adds to the communicator calls it makes, and the heavy ones at real sizes.

mpiexec -n 2 python benchmarks/operators.py
"""

import click
import numpy as np

import mpicoll
from mpicoll import ops
from mpicoll.commands.timing import Contender, Schedule, race

SOFTMAX = "ops.c_softmax_with_cross_entropy"
SEND, RECV = "comm.send(x, after)", "comm.recv(before)"
WRAPPERS = {
    "c_allreduce_sum": ("ops.c_allreduce_sum(x)", "comm.allreduce(x)"),
    "c_allreduce_sum, queued": (
        "ops.c_allreduce_sum(x, use_calc_stream=False).wait()",
        "comm.allreduce(x, async_op=True).wait()",
    ),
    "c_allreduce": ("ops.c_allreduce(x, reduce_type=2)", "comm.allreduce(x, 'max')"),
    "mp_allreduce_sum": ("ops.mp_allreduce_sum(x)", "comm.allreduce(x)"),
    "c_reduce_sum": ("ops.c_reduce_sum(x, root_id=0)", "comm.reduce(x)"),
    "c_broadcast": ("ops.c_broadcast(x, root=0)", "comm.broadcast(x)"),
    "c_allgather": ("ops.c_allgather(x, ring_id=0, nranks=size)", "comm.allgather(x)"),
    "c_reducescatter": ("ops.c_reducescatter(x, nranks=size)", "comm.reduce_scatter(x)"),
    "c_scatter": ("ops.c_scatter(x, nranks=size)", "comm.scatter(x)"),
    "alltoall": ("ops.alltoall(x)", "comm.alltoall(x)"),
    "c_concat": ("ops.c_concat(x, nranks=size, rank=rank)", "comm.allgather(x, axis=-1)"),
    "partial_allgather": ("ops.partial_allgather(x)", "comm.allgather(chunk)"),
    "partial_allgather, in place": (
        "ops.partial_allgather(x, out=x)",
        "comm.allgather(chunk, out=x)",
    ),
    "barrier": ("ops.barrier()", "comm.barrier()"),
    "c_sync_comm_stream": ("ops.c_sync_comm_stream(x)", "comm.synchronize()"),
    "c_wait_compute": ("ops.c_wait_compute(x)", "comm.wait_compute(x)"),
    "c_wait_comm": ("ops.c_wait_comm(x)", "comm.wait_comm(x)"),
    "send_v2": (f"ops.send_v2(x, after); {RECV}", f"{SEND}; {RECV}"),
    "recv_v2": (f"{SEND}; ops.recv_v2(before)", f"{SEND}; {RECV}"),
    "recv_v2, checked": (
        f"{SEND}; ops.recv_v2(before, out_shape=shape, dtype=5)",
        f"{SEND}; {RECV}",
    ),
    "partial_send": (f"ops.partial_send(x, after); {RECV}", f"{SEND}; {RECV}"),
    "partial_recv": (f"{SEND}; ops.partial_recv(before, out_shape=shape)", f"{SEND}; {RECV}"),
    "partial_recv, in place": (
        f"{SEND}; ops.partial_recv(before, out=x)",
        f"{SEND}; comm.recv(before, out=x)",
    ),
    "global_scatter": (
        "ops.global_scatter(x, counts, counts)",
        "comm.alltoall(counts); comm.alltoallv(x, counts)",
    ),
}
"""An operator's call, and the communicator's calls that it makes."""


def seconds(comm, statements, names, calls, rounds):
    """Each statement's median time."""
    contenders = [Contender(each, {"ops": ops, "comm": comm, **names}) for each in statements]
    return race(comm, contenders, Schedule(rounds, calls=calls, warmup=calls))


def overheads(comm, calls, rounds):
    x, rank, size = np.ones(comm.size, np.float32), comm.rank, comm.size
    names = {"x": x, "chunk": x[rank : rank + 1], "shape": [size], "counts": np.ones(size, int)}
    names |= {"rank": rank, "size": size, "after": (rank + 1) % size, "before": (rank - 1) % size}
    yield f"{'µs a call':30}{'operator':>10}{'wrapped':>10}{'added':>10}"
    for name, statements in WRAPPERS.items():
        ours, wrapped = (1e6 * each for each in seconds(comm, statements, names, calls, rounds))
        yield f"{name:30}{ours:10.2f}{wrapped:10.2f}{ours - wrapped:10.2f}"


def workloads(comm, tokens, width, shard, dtype):
    """Each heavy operator's call, with the array that is as large as its result."""
    random = np.random.default_rng(0)
    ids = random.zipf(1.2, tokens) * 7919 % (shard * comm.size)
    logits = random.standard_normal((tokens // 4, shard), np.float32).astype(dtype)
    label, first = ids[: len(logits)], comm.rank * shard
    softmax, loss = ops.c_softmax_with_cross_entropy(logits, label)
    w, x = np.ones((shard, width), dtype), np.ones((tokens, width), dtype)
    sent = np.random.default_rng(comm.rank).multinomial(
        tokens, [1 / (8 * comm.size)] * 8 * comm.size
    )
    incoming = ops.alltoall(sent)
    routed = ops.global_scatter(x, sent, incoming)
    return locals(), {
        "c_embedding": ("ops.c_embedding(w, ids, first)", "x"),
        "c_embedding_grad": ("ops.c_embedding_grad(w, ids, x, first)", "w"),
        "softmax": (f"{SOFTMAX}(logits, label)", "logits"),
        "softmax's gradient": (f"{SOFTMAX}_grad(softmax, label, loss)", "logits"),
        "global_scatter": ("ops.global_scatter(x, sent, incoming)", "x"),
        "global_gather": ("ops.global_gather(routed, sent, incoming)", "x"),
        "c_concat": (f"ops.c_concat(x[:, : width // {comm.size}])", "x"),
    }


def heavy(comm, tokens, width, shard, rounds):
    yield f"\n{tokens} tokens of width {width}, {shard} classes and 8 experts a rank"
    yield f"{'ms a call':30}{'dtype':>10}{'operator':>10}{'one copy':>10}"
    for dtype in ("float32", "float16", "bfloat16"):
        names, calls = workloads(comm, tokens, width, shard, dtype)
        for name, (call, array) in calls.items():
            ours, copy = seconds(comm, [call, f"{array}.copy()"], names, 1, rounds)
            yield f"{name:30}{dtype:>10}{1e3 * ours:10.1f}{1e3 * copy:10.1f}"


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Few calls on small arrays, to see that it runs.")
def main(quick):
    with mpicoll.init() as comm:
        tables = [
            overheads(comm, *((3, 1) if quick else (500, 15))),
            heavy(comm, *((16, 16, 16, 1) if quick else (4096, 1024, 25000, 7))),
        ]
        for table in tables:
            for line in table:
                if comm.rank == 0:
                    click.echo(line)


if __name__ == "__main__":
    main()
