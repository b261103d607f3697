"""PyTorch's collectives in terms of a communicator's.

PyTorch matches tensors by their number of elements, not by shape, so everything travels flat.
Each function checks and views its tensors at once, and returns the job that does the transfer.
Its name is the one in torch.distributed, which errors and the profiler show.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .. import dtypes
from ..arrays.frameworks import framework_of
from ..communicator import Communicator
from ..errors import MismatchError
from ..transport.threads import SafeLock

Job = Callable[[], object]
Tensors = Sequence[Any]

TORCH: Any = framework_of(torch.empty(0))
_SEPARATELY_FROM_BYTES = 64 << 10
"""From this size on, a call for each tensor of a list costs less than copying them into one."""
_NAMES = {"PRODUCT": "prod"} | {name.upper(): name for name in dtypes.REDUCTIONS if name != "prod"}

REDUCTIONS: dict[int, Any] = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, k))): v for k, v in _NAMES.items()
}
"""By the hash of a ReduceOp, which is the quickest way to its kind."""


def view(tensor: Any) -> np.ndarray:
    """The memory of `tensor`: flat if it is contiguous, and otherwise in its own shape."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, got {type(tensor).__name__}")
    if (array := TORCH.plain(tensor)) is not None:
        return array
    array = TORCH.memory_of(tensor)
    return array.reshape(-1) if array.flags.c_contiguous else array


def place(tensor: Any, dtype: Any = None, count: int | None = None) -> np.ndarray:
    """The view of a tensor that is to get `count` elements of `dtype`."""
    array = view(tensor)
    if not array.flags.writeable:
        raise ValueError("an expanded or lazily conjugated tensor cannot take a result; clone it")
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"the output has dtype {array.dtype}, but the input has {dtype}")
    if count is not None and array.size != count:
        raise ValueError(f"the output has {array.size} elements, but the result has {count}")
    return array


def staged(tensor: Any) -> tuple[np.ndarray, Job | None]:
    """A flat array to receive `tensor` in, and what must then be done, if anything."""
    if (out := place(tensor)).ndim == 1:
        return out, None
    flat = np.empty(out.size, out.dtype)
    fill, turn = cache(lambda: _fill(out, flat)), SafeLock()

    def finish() -> None:
        with turn:  # A future's callback and a wait may come at once.
            fill()

    return flat, finish


def only(items: Sequence[Any]) -> Any:
    """The one item of a list that PyTorch once had an item for each device in."""
    if len(items) != 1:
        raise ValueError(
            f"expected one tensor, or one list of them, on each rank; got {len(items)}"
        )
    return items[0]


def all_reduce(comm: Communicator, tensors: Tensors, op: Any) -> Job:
    if only(tensors).is_sparse:
        return _allreduce_sparse(comm, tensors[0], op)
    x = place(tensors[0])
    reduce = _reducer(comm, op, x)
    return lambda: reduce(x, comm.allreduce, x)


def all_reduce_coalesced(comm: Communicator, tensors: Tensors, op: Any) -> Job:
    xs = [place(tensor) for tensor in tensors]
    reduce = _reducer(comm, op, *xs)
    name = REDUCTIONS.get(hash(op))
    if name is None or any(is_integer_mean(name, x) for x in xs):
        return lambda: [reduce(x, comm.allreduce, x) for x in xs]

    def job() -> None:
        flats = [x if x.ndim == 1 else x.flatten() for x in xs]
        comm.allreduce_many(flats, name, out=flats)
        for x, flat in zip(xs, flats, strict=True):
            if x.ndim != 1:
                _fill(x, flat)

    return job


def reduce(comm: Communicator, tensors: Tensors, op: Any, root: int) -> Job:
    x = (place if comm.rank == root else view)(only(tensors))
    reduce = _reducer(comm, op, x)
    return lambda: reduce(x, comm.reduce, x, root=root)


def broadcast(comm: Communicator, tensors: Tensors, root: int) -> Job:
    if comm.rank == root:
        x = view(only(tensors))
        return lambda: _send_from(comm, x.reshape(-1))
    out = place(only(tensors))
    return lambda: _into(out, comm.broadcast, None, root=root)


def all_gather_single(comm: Communicator, output: Any, input: Any) -> Job:
    x = view(input)
    out = place(output, x.dtype, x.size * comm.size)
    return lambda: _into(out, comm.allgather, x.reshape(-1))


def reduce_scatter_single(comm: Communicator, output: Any, input: Any, op: Any) -> Job:
    x = view(input)
    out = place(output, x.dtype)
    if x.size != out.size * comm.size:
        raise ValueError(
            f"the input has {x.size} elements, but must have the output's {out.size} for each of "
            f"{comm.size} ranks"
        )
    reduce = _reducer(comm, op, x)
    return lambda: reduce(out, comm.reduce_scatter, x)


def all_gather(comm: Communicator, outputs: Sequence[Tensors], inputs: Tensors) -> Job:
    x = view(only(inputs))
    outs = [place(each, x.dtype) for each in _by_rank(comm, only(outputs))]
    place(outputs[0][comm.rank], count=x.size)
    if _go_together(outs):
        return lambda: _share_out(comm.allgather(x.reshape(-1)), outs)

    def job() -> None:
        mine = x.reshape(-1)
        if any(np.may_share_memory(mine, out) for out in outs[: comm.rank]):
            mine = mine.copy()
        for root, out in enumerate(outs):
            _into(out, comm.broadcast, mine if root == comm.rank else None, root=root)

    return job


def reduce_scatter(comm: Communicator, outputs: Tensors, inputs: Sequence[Tensors], op: Any) -> Job:
    xs = _alike(_by_rank(comm, only(inputs)))
    out = place(only(outputs), xs[0].dtype, xs[comm.rank].size)
    reduce = _reducer(comm, op, *xs)
    if _go_together(xs):
        return lambda: reduce(out, comm.reduce_scatter, _joined(xs))

    def job() -> None:
        early = any(np.may_share_memory(out, x) for x in xs[comm.rank + 1 :])
        target = np.empty(out.size, out.dtype) if early else out
        for root, x in enumerate(xs):
            reduce(target, comm.reduce, x, root=root)
        if early:
            _fill(out, target)

    return job


def gather(comm: Communicator, outputs: Sequence[Tensors], inputs: Tensors, root: int) -> Job:
    x = view(only(inputs))
    if comm.rank != root:
        return lambda: comm.gather(x.reshape(-1), root=root)
    outs = [place(each, x.dtype, x.size) for each in _by_rank(comm, only(outputs))]
    return lambda: _share_out(comm.gather(x.reshape(-1), root=root), outs)


def gather_single(comm: Communicator, output: Any, input: Any, root: int) -> Job:
    x = view(input)
    out = place(output, x.dtype, x.size * comm.size) if comm.rank == root else x
    return lambda: _into(out, comm.gather, x.reshape(-1), root=root)


def scatter(comm: Communicator, outputs: Tensors, inputs: Sequence[Tensors], root: int) -> Job:
    out = place(only(outputs))
    if comm.rank != root:
        return lambda: _into(out, comm.scatter, None, root=root)
    xs = _alike(_by_rank(comm, only(inputs)))
    for x in xs:
        place(outputs[0], x.dtype, x.size)
    return lambda: _into(out, comm.scatter, _joined(xs), root=root)


def all_to_all_single(
    comm: Communicator, output: Any, input: Any, output_rows: list[int], input_rows: list[int]
) -> Job:
    x = view(input)
    sent = _counts(comm, "input", input, input_rows)
    out = place(output, x.dtype, None if output_rows or input_rows else x.size)
    expected = _counts(comm, "output", output, output_rows)
    if not (output_rows or input_rows):
        return lambda: _into(out, comm.alltoall, x.reshape(-1))
    return lambda: _exchange(comm, x.reshape(-1), sent, expected, [out])


def all_to_all(comm: Communicator, outputs: Tensors, inputs: Tensors) -> Job:
    xs = _alike(_by_rank(comm, inputs))
    outs = [place(each, xs[0].dtype) for each in _by_rank(comm, outputs)]
    sent, expected = [x.size for x in xs], [out.size for out in outs]
    return lambda: _exchange(comm, _joined(xs), sent, expected, outs)


def all_gather_coalesced(comm: Communicator, outputs: Sequence[Tensors], inputs: Tensors) -> Job:
    if any(len(each) != len(inputs) for each in _by_rank(comm, outputs)):
        raise ValueError(f"each rank's output list must have {len(inputs)} tensors, as the input")
    columns = zip(zip(*outputs, strict=True), inputs, strict=True)
    return _in_turn([all_gather(comm, [column], [x]) for column, x in columns])


def all_gather_single_coalesced(comm: Communicator, outputs: Tensors, inputs: Tensors) -> Job:
    return _in_turn([all_gather_single(comm, *pair) for pair in zip(outputs, inputs, strict=True)])


def reduce_scatter_single_coalesced(
    comm: Communicator, outputs: Tensors, inputs: Tensors, op: Any
) -> Job:
    pairs = zip(outputs, inputs, strict=True)
    return _in_turn([reduce_scatter_single(comm, *pair, op) for pair in pairs])


def barrier(comm: Communicator) -> Job:
    return comm.barrier


def _allreduce_sparse(comm: Communicator, tensor: Any, op: Any) -> Job:
    """The gradient of a sparse embedding: every rank's entries, with equal indices added up."""
    if REDUCTIONS.get(hash(op)) != "sum":
        raise ValueError("sparse tensors can only be summed")
    mine = tensor.detach().coalesce()
    indices, values = TORCH.memory_of(mine.indices().T), TORCH.memory_of(mine.values())
    inference = tensor.is_inference()

    def job() -> None:
        if len(shapes := set(comm.allgather_object(tuple(mine.shape)))) > 1:
            raise MismatchError(f"allreduce: the ranks' sparse tensors have shapes {shapes}")
        everyone = (TORCH.wrap(comm.allgatherv(indices)).T, TORCH.wrap(comm.allgatherv(values)))
        with torch.inference_mode(inference), torch.no_grad():
            total = torch.sparse_coo_tensor(*everyone, mine.shape, check_invariants=False)
            tensor.copy_(total.coalesce())

    return job


def _reducer(comm: Communicator, op: Any, *xs: np.ndarray) -> Callable[..., None]:
    """`_into` for a call that reduces any of `xs` by a ReduceOp."""
    name = REDUCTIONS.get(hash(op))
    if name is None and not (isinstance(op, dist.ReduceOp) and op == dist.ReduceOp.PREMUL_SUM):
        raise ValueError(f"unknown reduction {getattr(op, 'op', op)}")
    for x in xs:
        if name is None and x.dtype not in dtypes.REDUCTIONS["avg"]:
            raise TypeError("PREMUL_SUM takes floating-point tensors")
        if name is not None and not is_integer_mean(name, x):
            dtypes.check_reduction(name, x.dtype)
    factor = None if name else float(op.factor)

    def reduce(out: np.ndarray, call: Callable[..., Any], x: np.ndarray, **options: Any) -> None:
        if factor is not None:
            with np.errstate(all="ignore"):
                x = np.multiply(x, factor, dtype=dtypes.accumulator(x.dtype)).astype(x.dtype)
        if not is_integer_mean(name, x):
            _into(out, call, x.reshape(-1), op=name or "sum", **options)
        elif (total := call(x.astype(f"{x.dtype.kind}8").reshape(-1), **options)) is not None:
            _fill(out, (total - np.fmod(total, comm.size)) // comm.size)

    return reduce


def is_integer_mean(name: str | None, x: np.ndarray) -> bool:
    """A communicator refuses it. Here it is rounded toward zero, as by NCCL."""
    return name == "avg" and x.dtype.kind in "iu"


def _into(out: np.ndarray, call: Callable[..., Any], x: np.ndarray | None, **options: Any) -> None:
    target = out if out.ndim == 1 else np.empty(out.size, out.dtype)
    if call(x, out=target, **options) is not None and target is not out:
        _fill(out, target)


def _send_from(comm: Communicator, x: np.ndarray) -> None:
    comm.broadcast(x, root=comm.rank, out=x if x.flags.writeable else None)


def _fill(out: np.ndarray, flat: np.ndarray) -> None:
    out[...] = flat.reshape(out.shape)


def _share_out(flat: Any, outs: list[np.ndarray]) -> None:
    start = 0
    for out in outs:
        _fill(out, flat[start : start + out.size])
        start += out.size


def _joined(xs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(xs, axis=None)


def _go_together(arrays: list[np.ndarray]) -> bool:
    first = arrays[0]
    return first.nbytes < _SEPARATELY_FROM_BYTES and all(a.size == first.size for a in arrays)


def _by_rank(comm: Communicator, items: Sequence[Any]) -> Sequence[Any]:
    if len(items) != comm.size:
        raise ValueError(f"the list has {len(items)} items, but needs {comm.size}: one per rank")
    return items


def _alike(tensors: Tensors) -> list[np.ndarray]:
    xs = [view(tensor) for tensor in tensors]
    if any(x.dtype != xs[0].dtype for x in xs):
        raise TypeError(f"the inputs differ in dtype: {[str(x.dtype) for x in xs]}")
    return xs


def _counts(comm: Communicator, role: str, tensor: Any, rows: Sequence[int]) -> list[int]:
    """The elements of `tensor` that belong to each rank."""
    length = len(tensor) if tensor.dim() else 1
    if not rows and length % comm.size:
        raise ValueError(f"the {role}'s {length} rows do not divide between {comm.size} ranks")
    rows = rows or [length // comm.size] * comm.size
    if len(rows) != comm.size or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"{role}_split_sizes must be {comm.size} non-negative integers that add up to the "
            f"{role}'s {length} rows; got {list(rows)}"
        )
    width = prod(tensor.shape[1:])
    return [int(count) * width for count in rows]


def _exchange(
    comm: Communicator, x: np.ndarray, sent: list[int], expected: list[int], outs: list[np.ndarray]
) -> None:
    direct = outs[0] if len(outs) == 1 and outs[0].ndim == 1 else None
    flat, received = comm.alltoallv(x, sent, out=direct, return_counts=True)
    if received != expected:
        raise MismatchError(
            f"all_to_all: rank {comm.rank} expected {expected} elements from the ranks, "
            f"but they sent {received}"
        )
    if direct is None:
        _share_out(flat, outs)


def _in_turn(jobs: list[Job]) -> Job:
    return lambda: [job() for job in jobs]
