"""Each case through torch.distributed's Gloo backend, on tensors that view the same arrays."""

import socket
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import numpy as np

from ... import dtypes
from ...communicator import Communicator
from ...errors import UnavailableError
from .calls import CheckedCall, roundtrip
from .workload import IN_PLACE, MANY, NO_OUT, ROUNDTRIP, STRIDED, Workload

_CALLS = {
    "allreduce": "dist.all_reduce(y, op)",
    "allreduce_many": "for each in parts: dist.all_reduce(each, op)",
    "reduce": "dist.reduce(y, root, op)",
    "broadcast": "dist.broadcast(y, root)",
    "reduce_scatter": "dist.reduce_scatter_single(y, x, op)",
    "allgather": "dist.all_gather_single(y, x)",
    "gather": "dist.gather(x, parts if rank == root else None, root)",
    "scatter": "dist.scatter(y, parts if rank == root else None, root)",
    "alltoall": "dist.all_to_all_single(y, x)",
    "alltoallv": "dist.all_to_all_single(y, x, counts, counts)",
    "barrier": "dist.barrier()",
    "sendrecv": "sending = dist.isend(x, after)\ndist.recv(y, before)\nsending.wait()",
}
_ONLY_IN_PLACE = ("allreduce", "allreduce_many", "reduce", "broadcast")
_NEVER_IN_PLACE = ("alltoall", "alltoallv", "sendrecv")


class Gloo:
    """A Gloo process group of the ranks of `comm`. Making it is collective."""

    def __init__(self, comm: Communicator) -> None:
        if not all(comm.allgather_object(bool(find_spec("torch")))):
            raise UnavailableError("--vs gloo needs PyTorch on every rank: pip install torch")
        import torch.distributed

        self._torch, self._dist = torch, torch.distributed
        # As torchrun does, or the ranks' threads would fight for the cores.
        torch.set_num_threads(1)
        host = "127.0.0.1" if comm.local_size == comm.size else socket.gethostname()
        store = None
        if comm.rank == 0:
            store = self._dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        address = comm.broadcast_object(store and (host, store.port))
        self._dist.init_process_group(
            "gloo",
            store=store or self._dist.TCPStore(*address),
            rank=comm.rank,
            world_size=comm.size,
            timeout=timedelta(seconds=comm.timeout or 1800),
        )

    def close(self) -> None:
        """Leave the process group."""
        self._dist.destroy_process_group()

    def call(self, workload: Workload) -> CheckedCall | None:
        """The case on Gloo, or None if Gloo has no such call."""
        case, op = workload.case, workload.case.op
        to_self = case.ranks == 1 and op.name == "sendrecv"
        if to_self or not (op.name in _CALLS or op is ROUNDTRIP):
            return None
        x, y = self._tensor(workload.x), self._tensor(workload.y)
        reduction = {"prod": "product"}.get(case.reduction or "", case.reduction or "sum")
        counts = case.blocks(workload.rank)
        names = {"dist": self._dist, "x": x, "y": y, "model": y, "counts": counts}
        names["op"] = getattr(self._dist.ReduceOp, reduction.upper())
        lines = ["y = model.new_empty(model.shape)"] * (case.mode == NO_OUT)
        if op.name in _ONLY_IN_PLACE:
            copy = "if rank == root: y.copy_(x)" if op.from_root else "y.copy_(x)"
            lines += [copy] * (case.mode != IN_PLACE)
        elif case.mode == STRIDED or (case.mode == IN_PLACE and op.name in _NEVER_IN_PLACE):
            names["given"], names["x"] = x, x.new_empty(x.shape)
            lines.append("x.copy_(given)")
        if op is MANY or (op.rooted and op.name not in _ONLY_IN_PLACE):
            whole = "x" if op.splits else "y"
            names["parts"] = list(names[whole].split(counts))
            lines += [f"parts = list({whole}.split(counts))"] * (case.mode == NO_OUT)
        if op is ROUNDTRIP:
            calls = "dist.send(x, peer)", "dist.recv(y, peer)", "dist.send(y, peer)"
            lines.append(roundtrip(workload, *calls))
        else:
            lines.append(_CALLS[op.name])

        def judge(y: Any, root: int) -> int:
            return workload.count_wrong(y.view(self._torch.uint8).numpy().view(case.dtype), root)

        refusals = RuntimeError, ValueError, TypeError
        return CheckedCall(workload, "\n".join(lines), names, judge, refusals)

    def _tensor(self, array: np.ndarray) -> Any:
        if array.dtype == dtypes.BFLOAT16:
            return self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        return self._torch.from_numpy(array)
