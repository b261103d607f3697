"""What the loops of real programs do, as statements for mpicoll and for mpi4py. See patterns.py.

In each, `x` is an input and `out` an array like it; `whole` has room for one from each rank. `n` is
a length from 1 to 3,000 that is new on each call, and `root` moves on with it.
"""

from typing import NamedTuple

K, M = 1 << 10, 1 << 20


class Pattern(NamedTuple):
    name: str
    ours: str
    theirs: str
    sizes: tuple[int, ...] = (0,)
    """The bytes of `x` in each row; 0 where the pattern has its own."""
    late: float = 0
    """The seconds by which the last rank comes late. Time then runs from its arrival."""


def new_length(call, ours, theirs):
    return Pattern(f"{call}, new length", ours, theirs)


def late(call, ours, theirs, seconds):
    # `start` is the timing loop's reading of the clock, which all ranks of a host share.
    arrive = f"if rank == ranks - 1: sleep({seconds}); stamp[0] = clock()\n"
    pair = (f"{arrive}{each}\nstart = stamp[0]" for each in (ours, theirs))
    return Pattern(f"leaving {call} after a peer {seconds * 1e3:g} ms late", *pair, late=seconds)


LATE_ALLREDUCE = "comm.allreduce(stamp, 'max', out=stamp)", "mpi.Allreduce(IN_PLACE, stamp, MAX)"
LATE_RECV = (
    "comm.send(stamp, 0) if rank == ranks - 1 else rank or comm.recv(ranks - 1, out=stamp)",
    "mpi.Send(stamp, 0) if rank == ranks - 1 else rank or mpi.Recv(stamp, ranks - 1)",
)
SWAP = "comm.sendrecv(x, after, before, out=out)", "mpi.Sendrecv(x, after, 0, out, before)"
ALLREDUCE = "comm.allreduce(x, out=out)", "mpi.Allreduce(x, out)"
POSTED = Pattern(
    "4 receives and 4 sends, then their waits",
    "works = [comm.recv(before, tag=t, out=outs[t], async_op=True) for t in range(4)]\n"
    "works += [comm.send(x, after, tag=t, async_op=True) for t in range(4)]\n"
    "for work in works: work.wait()",
    "works = [mpi.Irecv(outs[t], before, t) for t in range(4)]\n"
    "works += [mpi.Isend(x, after, t) for t in range(4)]\n"
    "Waitall(works)",
    (8, K, 16 * K, 256 * K, 4 * M),
)
OBJECT_MESSAGE = Pattern(
    "send_object and recv_object, new length",
    "comm.send_object(text[:n], after); comm.recv_object(before)",
    "mpi.sendrecv(text[:n], after, source=before)",
)
OBJECT_BROADCAST = Pattern(
    "broadcast_object, new length",
    "comm.broadcast_object(text[:n], root=root)",
    "mpi.bcast(text[:n], root)",
)

CHANGING = [
    new_length("allreduce", "comm.allreduce(x[:n])", "mpi.Allreduce(x[:n], empty(n, f4))"),
    new_length(
        "allreduce with out",
        "comm.allreduce(x[:n], out=out[:n])",
        "mpi.Allreduce(x[:n], out[:n])",
    ),
    new_length(
        "reduce",
        "comm.reduce(x[:n], root=root, out=out[:n])",
        "mpi.Reduce(x[:n], out[:n], SUM, root)",
    ),
    new_length(
        "reduce_scatter",
        "comm.reduce_scatter(whole[: n * ranks], out=out[:n])",
        "mpi.Reduce_scatter_block(whole[: n * ranks], out[:n])",
    ),
    new_length("scan", "comm.scan(x[:n], out=out[:n])", "mpi.Scan(x[:n], out[:n])"),
    new_length("exscan", "comm.exscan(x[:n], out=out[:n])", "mpi.Exscan(x[:n], out[:n])"),
    new_length(
        "reduce_scatterv",
        "comm.reduce_scatterv(whole[: n * ranks], [n] * ranks, out=out[:n])",
        "mpi.Reduce_scatter(whole[: n * ranks], out[:n], [n] * ranks)",
    ),
    new_length(
        "broadcast",
        "comm.broadcast(y := out[:n], root=root, out=y)",
        "mpi.Bcast(out[:n], root)",
    ),
    new_length(
        "broadcast of a shape that only the root knows",
        "comm.broadcast(x[:n] if rank == root else None, root=root)",
        "length[0] = n; mpi.Bcast(length, root)\n"
        "mpi.Bcast(x[:n] if rank == root else empty(length[0], f4), root)",
    ),
    new_length("allgather", "comm.allgather(x[:n])", "mpi.Allgather(x[:n], empty(n * ranks, f4))"),
    new_length(
        "gather",
        "comm.gather(x[:n], root=root, out=whole[: n * ranks])",
        "mpi.Gather(x[:n], whole[: n * ranks], root)",
    ),
    new_length(
        "scatter",
        "comm.scatter(whole[: n * ranks], root=root, out=out[:n])",
        "mpi.Scatter(whole[: n * ranks], out[:n], root)",
    ),
    new_length(
        "alltoall",
        "comm.alltoall(whole[: n * ranks])",
        "mpi.Alltoall(whole[: n * ranks], empty(n * ranks, f4))",
    ),
    new_length(
        "allgatherv",
        "comm.allgatherv(x[: n + rank])",
        "length[0] = n + rank; mpi.Allgather(length, counts); c = counts.tolist()\n"
        "mpi.Allgatherv(x[: n + rank], [empty(sum(c), f4), c])",
    ),
    new_length(
        "gatherv",
        "comm.gatherv(x[: n + rank], root=root)",
        "length[0] = n + rank; mpi.Gather(length, counts, root); c = counts.tolist()\n"
        "mpi.Gatherv(x[: n + rank], [empty(sum(c), f4), c] if rank == root else None, root)",
    ),
    new_length(
        "scatterv",
        "comm.scatterv(whole[: n * ranks] if rank == root else None, [n] * ranks, root=root)",
        "counts[:] = n; mpi.Scatter(counts, length, root)\n"
        "mpi.Scatterv([whole[: n * ranks], [n] * ranks], empty(length[0], f4), root)",
    ),
    new_length(
        "alltoallv",
        "comm.alltoallv(whole[: n * ranks], [n] * ranks)",
        "counts[:] = n; mpi.Alltoall(IN_PLACE, counts); c = counts.tolist()\n"
        "mpi.Alltoallv([whole[: n * ranks], [n] * ranks], [empty(sum(c), f4), c])",
    ),
    new_length(
        "sendrecv",
        "comm.sendrecv(x[:n], after, before, out=out[:n])",
        "mpi.Sendrecv(x[:n], after, 0, out[:n], before)",
    ),
]

ASYNCHRONOUS = [
    POSTED,
    Pattern(
        "a receive and a send, then their waits",
        "work = comm.recv(before, out=out, async_op=True)\n"
        "comm.send(x, after, async_op=True).wait(); work.wait()",
        "work = mpi.Irecv(out, before); mpi.Isend(x, after).Wait(); work.Wait()",
        (8, 64 * K),
    ),
    Pattern(
        "2 receives and 2 sends, then wait_any twice",
        "works = [comm.recv(before, tag=t, out=outs[t], async_op=True) for t in range(2)]\n"
        "for t in range(2): comm.send(x, after, tag=t)\n"
        "for t in range(2): works.remove(wait_any(works))",
        "works = [mpi.Irecv(outs[t], before, t) for t in range(2)]\n"
        "for t in range(2): mpi.Send(x, after, t)\n"
        "for t in range(2): Waitany(works)",
        (8,),
    ),
    Pattern(
        "a receive, a send, then polling with done",
        "work = comm.recv(before, out=out, async_op=True); comm.send(x, after)\n"
        "while not work.done(): pass",
        "work = mpi.Irecv(out, before); mpi.Send(x, after)\nwhile not work.Test(): pass",
        (8,),
    ),
    Pattern(
        "allreduce and its wait",
        "comm.allreduce(x, out=out, async_op=True).wait()",
        "mpi.Iallreduce(x, out).Wait()",
        (8, K, 256 * K),
    ),
    Pattern(
        "alltoallv and its wait",
        "comm.alltoallv(x, out=out, async_op=True).wait()",
        "mpi.Ialltoallv(x, out).Wait()",
        (K, 100 * K),
    ),
    Pattern(
        "4 allreduces, then their waits",
        "for work in [comm.allreduce(x, out=each, async_op=True) for each in outs]: work.wait()",
        "Waitall([mpi.Iallreduce(x, each) for each in outs])",
        (8,),
    ),
    Pattern(
        "allreduce, then polling with done",
        "work = comm.allreduce(x, out=out, async_op=True)\nwhile not work.done(): pass",
        "work = mpi.Iallreduce(x, out)\nwhile not work.Test(): pass",
        (8, 256 * K),
    ),
    Pattern(
        "a receive that is pending through a barrier",
        "work = comm.recv(0, out=out, async_op=True) if rank == 1 else rank or comm.send(x, 1)\n"
        "comm.barrier(); rank == 1 and work.wait()",
        "work = mpi.Irecv(out, 0) if rank == 1 else rank or mpi.Send(x, 1)\n"
        "mpi.Barrier(); rank == 1 and work.Wait()",
        (M,),
    ),
    Pattern(
        "a receive into a column of 64, a send and its wait",
        "work = comm.recv(before, out=grid[:, 0], async_op=True)\n"
        "comm.send(grid[:, 1], after); work.wait()",
        "work = mpi.Irecv(column := empty(64, f4), before)\n"
        "mpi.Send(grid[:, 1].copy(), after); work.Wait(); grid[:, 0] = column",
    ),
    Pattern(
        "a receive from any rank, its wait and its source",
        "work = comm.recv(ANY, out=out, async_op=True); comm.send(x, after)\n"
        "work.wait(); work.source",
        "work = mpi.Irecv(out); mpi.Send(x, after)\nwork.Wait(status); status.source",
        (8,),
    ),
    Pattern(
        "recv_object and send_object, then their waits",
        "work = comm.recv_object(before, async_op=True)\n"
        "comm.send_object(text[:n], after, async_op=True).wait(); work.wait()",
        "work = mpi.irecv(source=before); mpi.isend(text[:n], after).wait(); work.wait()",
    ),
    new_length(
        "a receive of unknown shape from any rank, with any tag",
        "comm.send(x[:n], after, tag=n)\n"
        "work = comm.recv(ANY, tag=ANY, async_op=True); work.wait(); work.source; work.tag",
        "work = mpi.Isend(x[:n], after, n); mpi.Probe(status=status)\n"
        "mpi.Recv(empty(status.Get_count(FLOAT), f4), status.source, status.tag); work.Wait()",
    ),
    Pattern("barrier and its wait", "comm.barrier(async_op=True).wait()", "mpi.Ibarrier().Wait()"),
]

MESSAGES = [
    Pattern("sendrecv", *SWAP, (8, 3 * K, 100 * K, 3 * M)),
    Pattern(
        "send, probe, then recv",
        "comm.send(x, after); found = comm.probe(); comm.recv(found.source, tag=found.tag)",
        "mpi.Send(x, after); mpi.Probe(status=status)\n"
        "mpi.Recv(empty(status.Get_count(FLOAT), f4), status.source, status.tag)",
        (8, K),
    ),
    new_length(
        "send, probe, then recv",
        "comm.send(x[:n], after, tag=n); found = comm.probe()\n"
        "comm.recv(found.source, tag=found.tag)",
        "work = mpi.Isend(x[:n], after, n); mpi.Probe(status=status)\n"
        "mpi.Recv(empty(status.Get_count(FLOAT), f4), status.source, status.tag); work.Wait()",
    ),
    Pattern(
        "send, then polling with probe, then recv",
        "comm.send(x, after)\nwhile comm.probe(block=False) is None: pass\n"
        "comm.recv(before, out=out)",
        "mpi.Send(x, after)\nwhile not mpi.Iprobe(): pass\nmpi.Recv(out, before)",
        (8,),
    ),
    Pattern(
        "probe that finds nothing", "comm.probe(tag=9999, block=False)", "mpi.Iprobe(tag=9999)"
    ),
    Pattern(
        "send, then recv from any rank with any tag",
        "comm.send(x, after, tag=n); comm.recv(ANY, tag=ANY, out=out)",
        "mpi.Send(x, after, n); mpi.Recv(out)",
        (8,),
    ),
    Pattern(
        "2 sends, received in the other order",
        "comm.send(x, after, tag=1); comm.send(x, after, tag=2)\n"
        "comm.recv(before, tag=2, out=out); comm.recv(before, tag=1, out=out)",
        "mpi.Send(x, after, 1); mpi.Send(x, after, 2)\n"
        "mpi.Recv(out, before, 2); mpi.Recv(out, before, 1)",
        (8,),
    ),
    Pattern(
        "400 sends, a barrier, then their receives",
        "rank or [comm.send(x, 1) for _ in range(400)]; comm.barrier()\n"
        "rank == 1 and [comm.recv(0, out=out) for _ in range(400)]",
        "rank or [mpi.Send(x, 1) for _ in range(400)]; mpi.Barrier()\n"
        "rank == 1 and [mpi.Recv(out, 0) for _ in range(400)]",
        (256,),
    ),
    Pattern(
        "sendrecv of a column into a column",
        "comm.sendrecv(grid[:, 1], after, before, out=grid[:, 0])",
        "mpi.Sendrecv(grid[:, 1].copy(), after, 0, column := empty(64, f4), before)\n"
        "grid[:, 0] = column",
    ),
    Pattern(
        "sendrecv in place",
        "comm.sendrecv(out, after, before, out=out)",
        "mpi.Sendrecv_replace(out, after, 0, before)",
        (K, M),
    ),
]

OBJECTS = [
    OBJECT_MESSAGE,
    OBJECT_BROADCAST,
    new_length("allgather_object", "comm.allgather_object(text[:n])", "mpi.allgather(text[:n])"),
    new_length(
        "gather_object", "comm.gather_object(text[:n], root=root)", "mpi.gather(text[:n], root)"
    ),
    new_length(
        "scatter_object",
        "comm.scatter_object([text[:n]] * ranks, root=root)",
        "mpi.scatter([text[:n]] * ranks, root)",
    ),
    new_length(
        "alltoall_object",
        "comm.alltoall_object([text[:n]] * ranks)",
        "mpi.alltoall([text[:n]] * ranks)",
    ),
    Pattern("allreduce_object of a list", "comm.allreduce_object([n])", "mpi.allreduce([n])"),
    Pattern(
        "broadcast_object of a dict with an array",
        "comm.broadcast_object({'step': n, 'x': x}, root=root)",
        "mpi.bcast({'step': n, 'x': x}, root)",
        (M,),
    ),
]

ARGUMENTS = [
    Pattern("allreduce of an int", "comm.allreduce(n)", "mpi.allreduce(n)"),
    Pattern("max of a float", "comm.allreduce(n / 3, 'max')", "mpi.allreduce(n / 3, MAX)"),
    Pattern("allreduce of a NumPy scalar", "comm.allreduce(x[0])", "mpi.allreduce(x[0])"),
    Pattern(
        "allreduce of an int and a float",
        "comm.allreduce(rank and n / 3)",
        "mpi.allreduce(rank and n / 3)",
    ),
    Pattern(
        "allreduce_many of a dict of 3 numbers",
        "comm.allreduce_many({'loss': n / 3, 'hits': n, 'seen': 32})",
        "{k: mpi.allreduce(v) for k, v in {'loss': n / 3, 'hits': n, 'seen': 32}.items()}",
    ),
    Pattern("exscan of an int", "comm.exscan(n)", "mpi.exscan(n)"),
    Pattern("minloc of a float", "comm.minloc(n / 3)", "mpi.allreduce((n / 3, rank), MPI.MINLOC)"),
    Pattern(
        "allreduce with MPI.MAX",
        "comm.allreduce(x, MAX, out=out)",
        "mpi.Allreduce(x, out, MAX)",
        (8,),
    ),
    Pattern(
        "allreduce with np.hypot",
        "comm.allreduce(x, np.hypot, out=out)",
        "mpi.Allreduce(x, out, hypot)",
        (8, 256 * K),
    ),
    Pattern(
        "alltoall of 64 x 64 from rows to columns",
        "comm.alltoall(grid, split_axis=1, concat_axis=0)",
        "blocks = grid.reshape(64, ranks, -1).swapaxes(0, 1).copy()\n"
        "mpi.Alltoall(blocks, empty((64 * ranks, 64 // ranks), f4))",
    ),
    Pattern("allgather of an int", "comm.allgather(n)", "mpi.allgather(n)"),
    Pattern(
        "allreduce with a computed op",
        "comm.allreduce(x, 'SUM'.lower(), out=out)",
        "'SUM'.lower(); mpi.Allreduce(x, out)",
        (8,),
    ),
    Pattern(
        "broadcast from a root that is a NumPy integer",
        "comm.broadcast(out, root=everyone[root], out=out)",
        "mpi.Bcast(out, everyone[root])",
        (8,),
    ),
    Pattern(
        "allreduce of two dtypes in turn",
        "comm.allreduce(x, out=out); comm.allreduce(counts, 'max', out=counts)",
        "mpi.Allreduce(x, out); mpi.Allreduce(IN_PLACE, counts, MAX)",
        (8,),
    ),
    Pattern(
        "allreduce of unaligned floats",
        "comm.allreduce(odd, out=odd_out)",
        "mpi.Allreduce([odd.view('u1'), FLOAT], [odd_out.view('u1'), FLOAT])",
        (4_000_012,),
    ),
    Pattern(
        "allreduce of a transposed 64 x 64",
        "comm.allreduce(grid.T)",
        "mpi.Allreduce(grid.T.copy(), empty((64, 64), f4))",
    ),
    Pattern(
        "allreduce in Fortran's order",
        "comm.allreduce(x.reshape(512, -1).T, out=out.reshape(512, -1).T)",
        "mpi.Allreduce(x.reshape(512, -1).T, out.reshape(512, -1).T)",
        (M,),
    ),
    Pattern(
        "sendrecv in Fortran's order",
        "comm.sendrecv(x.reshape(512, -1).T, after, before, out=out.reshape(512, -1).T)",
        "mpi.Sendrecv(x.reshape(512, -1).T, after, 0, out.reshape(512, -1).T, before)",
        (M,),
    ),
    Pattern(
        "allgather of 64 x 64 along axis 1",
        "comm.allgather(grid, axis=1)",
        "mpi.Allgather(grid, blocks := empty((ranks, 64, 64), f4)); concatenate(blocks, 1)",
    ),
    Pattern(
        "allreduce_many of 4",
        "comm.allreduce_many(outs, 'max', out=outs)",
        "for each in outs: mpi.Allreduce(IN_PLACE, each, MAX)",
        (8,),
    ),
]

RINGS = [
    Pattern("dup and close", "comm.dup().close()", "mpi.Dup().Free()"),
    Pattern("split and close", "comm.split(0, -rank).close()", "mpi.Split(0, ranks - rank).Free()"),
    Pattern(
        "dup, a first allreduce and close",
        "with comm.dup() as ring: ring.allreduce(x, out=out)",
        "ring = mpi.Dup(); ring.Allreduce(x, out); ring.Free()",
        (8, M),
    ),
]

LATE = [
    late("allreduce", *LATE_ALLREDUCE, 0.001),
    late("allreduce", *LATE_ALLREDUCE, 0.01),
    late("allreduce", *LATE_ALLREDUCE, 0.1),
    late("recv", *LATE_RECV, 0.01),
]
VERY_LATE = late("allreduce", *LATE_ALLREDUCE, 1.2)

GROUPS = {
    "changing": CHANGING,
    "asynchronous": ASYNCHRONOUS,
    "messages": MESSAGES,
    "objects": OBJECTS,
    "arguments": ARGUMENTS,
    "rings": RINGS,
    "late": LATE,
    # These run between two of MPICH's loopback hosts.
    "hosts": [
        Pattern("sendrecv", *SWAP, (8, K)),
        Pattern(
            "send, then recv",
            "comm.send(x, after); comm.recv(before, out=out)",
            "mpi.Send(x, after); mpi.Recv(out, before)",
            (8,),
        ),
        POSTED._replace(sizes=(K,)),
        OBJECT_MESSAGE,
        OBJECT_BROADCAST,
        Pattern("allreduce", *ALLREDUCE, (8,)),
        CHANGING[0],
    ],
}
