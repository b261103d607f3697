"""The torch.distributed process group: PyTorch's calling conventions, over one communicator."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .. import ANY
from ..arrays import adopt
from ..communicator import Communicator
from ..errors import MpicollError
from . import transfers
from .profiling import recorded
from .profiling import state as profiler
from .transfers import REDUCTIONS, TORCH, Job, is_integer_mean, only
from .work import DistWork

NAME = "mpicoll"

_SUM = dist.ReduceOp.SUM
_Allreduce, _Broadcast, _Barrier = dist.AllreduceOptions, dist.BroadcastOptions, dist.BarrierOptions
_NO_TIME = timedelta()


class ProcessGroup(dist.ProcessGroup):
    """What init_process_group and new_group return for the "mpicoll" backend."""

    # The calls that training loops make most try plain tensors first, inline, to save most
    # of a small call's time. `opts` is an options object, or the op or root itself.

    supports_splitting = False
    """Whether `split_group` works. Use `new_group`."""

    def __init__(self, comm: Communicator, store: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self._store = store
        self.comm = comm
        """The ring under this group, in order with its calls."""
        self._name = self._description = ""
        adopt(torch.empty(1, device="cpu"))  # The first tensor turns on the compiled TORCH.plain.

    def __repr__(self) -> str:
        return f"<mpicoll process group {self._name!r} on {self.comm}>"

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = _SUM) -> Any:
        if type(opts) is _Allreduce and len(tensors) == 1 and not profiler._is_profiler_enabled:
            x, name = TORCH.plain(tensors[0]), REDUCTIONS.get(hash(opts.reduceOp))
            if x is not None and name and not (name == "avg" and is_integer_mean(name, x)):
                if not opts.asyncOp:
                    self.comm.allreduce(x, name, out=x)
                    return None
                if opts.timeout <= _NO_TIME:
                    return DistWork(self.comm.allreduce(x, name, out=x, async_op=True), tensors)
        tensors = _listed(tensors)
        return self._start(transfers.all_reduce, opts, tensors, tensors, _op(opts, op))

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        return self._start(transfers.all_reduce_coalesced, opts, tensors, tensors, _op(opts))

    def broadcast(self, tensors: Any, opts: Any = None, timeout: Any = None, root: int = 0) -> Any:
        is_direct = type(opts) is _Broadcast and not (opts.asyncOp or profiler._is_profiler_enabled)
        if is_direct and len(tensors) == 1 and (x := TORCH.plain(tensors[0])) is not None:
            self.comm.broadcast(x, root=opts.rootRank, out=x)
            return None
        tensors = _listed(tensors)
        return self._start(transfers.broadcast, opts, tensors, tensors, _root(opts, root))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = _SUM, root: int = 0) -> Any:
        tensors = _listed(tensors)
        arguments = (tensors, getattr(opts, "reduceOp", op), _root(opts, root))
        return self._start(transfers.reduce, opts, tensors, *arguments)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        if opts is not None and not (opts.asyncOp or profiler._is_profiler_enabled):
            x, out = TORCH.plain(input), TORCH.plain(output)
            if x is not None and out is not None:
                self.comm.allgather(x, out=out)
                return None
        return self._start(transfers.all_gather_single, opts, [output], output, input)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        if opts is not None and not (opts.asyncOp or profiler._is_profiler_enabled):
            x, out, name = (
                TORCH.plain(input),
                TORCH.plain(output),
                REDUCTIONS.get(hash(opts.reduceOp)),
            )
            if x is not None and out is not None and name and not is_integer_mean(name, x):
                self.comm.reduce_scatter(x, name, out=out)
                return None
        arguments = (output, input, _op(opts))
        return self._start(transfers.reduce_scatter_single, opts, [output], *arguments)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._start(transfers.all_gather_single_coalesced, opts, outputs, outputs, inputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        arguments = (outputs, inputs, _op(opts))
        return self._start(transfers.reduce_scatter_single_coalesced, opts, outputs, *arguments)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        outputs = _nested(outputs)
        return self._start(transfers.all_gather, opts, _unnested(outputs), outputs, _listed(inputs))

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._start(
            transfers.all_gather_coalesced, opts, _unnested(outputs), outputs, inputs
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, op: Any = _SUM) -> Any:
        outputs = _listed(outputs)
        arguments = (outputs, _nested(inputs), _op(opts, op))
        return self._start(transfers.reduce_scatter, opts, outputs, *arguments)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Any:
        outputs = _nested(outputs)
        arguments = (outputs, _listed(inputs), _root(opts, root))
        return self._start(transfers.gather, opts, _unnested(outputs), *arguments)

    def gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        """Gather into one tensor on the root."""
        return self._start(transfers.gather_single, opts, [output], output, input, _root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None, root: int = 0) -> Any:
        outputs = _listed(outputs)
        arguments = (outputs, _nested(inputs), _root(opts, root))
        return self._start(transfers.scatter, opts, outputs, *arguments)

    def all_to_all_single(
        self, output: Any, input: Any, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Any:
        arguments = (output, input, list(output_rows), list(input_rows))
        return self._start(transfers.all_to_all_single, opts, [output], *arguments)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._start(transfers.all_to_all, opts, outputs, outputs, inputs)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        is_direct = type(opts) is _Barrier and not (opts.asyncOp or profiler._is_profiler_enabled)
        if is_direct and opts.timeout <= _NO_TIME:
            return self.comm.barrier()
        return self._start(transfers.barrier, timeout or opts, [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier with its own timeout. Every timeout names all the missing ranks."""
        self.barrier(timeout=timeout).wait()

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Any, dst: int, tag: int = 0) -> Any:
        if len(tensors) != 1 or (x := TORCH.plain(tensors[0])) is None:
            x = transfers.view(only(tensors)).reshape(-1)
        send: Any = self.comm.send
        if profiler._is_profiler_enabled:
            send = partial(recorded, "send", send)
        return DistWork(send(x, dst, tag=tag, async_op=True), tensors)

    def recv(self, tensors: Any, src: int, tag: int = 0) -> Any:
        finish = None
        if len(tensors) != 1 or (out := TORCH.plain(tensors[0])) is None:
            out, finish = transfers.staged(only(tensors))
        recv: Any = self.comm.recv
        if profiler._is_profiler_enabled:
            recv = partial(recorded, "recv", recv)
        return DistWork(recv(src, tag=tag, out=out, async_op=True), tensors, finish)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        return self.recv(tensors, ANY, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self.comm.timeout = timeout.total_seconds() or None

    def shutdown(self) -> None:
        self.comm.close()

    def abort(self) -> None:
        stream = self.comm._stream
        if stream.is_idle and not stream.ring.mailbox.transfers():
            self.shutdown()
        else:
            stream.ring.fail(MpicollError("the process group was aborted"))

    # PyTorch keeps the rest on a C++ backend object, which a group written in Python cannot have.

    def getBackendName(self) -> str:
        """The backend's name."""
        return NAME

    def getGroupName(self) -> str:
        """What `group_name` gives."""
        return self._name

    def setGroupName(self, name: str) -> None:
        """Take the name that PyTorch registers the group under."""
        self._name = name

    def getGroupDesc(self) -> str:
        """What `group_desc` gives."""
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """Take the `group_desc` of new_group."""
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        try:
            dist.get_backend(self)
        except ValueError:
            # Still being made: with any device, PyTorch would attach its flight recorder and fail.
            return []
        return [torch.device("cpu")]

    def _get_backend(self, device: Any) -> "ProcessGroup":
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"the {NAME} process group has no backend for {device}")
        return self

    def _start(self, prepare: Callable[..., Job], opts: Any, results: Any, *arguments: Any) -> Any:
        comm = self.comm
        try:
            job = prepare(comm, *arguments)
        except (TypeError, ValueError) as error:
            comm.reject(prepare.__name__, error)
        timeout = getattr(opts, "timeout", opts)
        if type(timeout) is timedelta and timeout > _NO_TIME:
            job = _limited(comm, job, timeout.total_seconds())
        is_async = getattr(opts, "asyncOp", True)

        def begin() -> Any:
            if is_async:
                return comm.enqueue(job)
            job()

        call = recorded(prepare.__name__, begin) if profiler._is_profiler_enabled else begin()
        return DistWork(call, list(results)) if is_async else None


def _limited(comm: Communicator, job: Job, seconds: float) -> Job:
    def limited() -> None:
        usual, comm.timeout = comm.timeout, seconds
        try:
            job()
        finally:
            comm.timeout = usual

    return limited


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _nested(lists: Any) -> Any:
    return [lists] if lists and isinstance(lists[0], torch.Tensor) else lists


def _unnested(lists: Any) -> list[Any]:
    return [tensor for tensors in lists for tensor in tensors]


def _op(opts: Any, op: Any = _SUM) -> Any:
    return op if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any, root: int = 0) -> Any:
    return root if opts is None else getattr(opts, "rootRank", opts)
