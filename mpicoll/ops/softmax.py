"""Softmax and cross entropy over classes that are split between ranks."""

import zlib
from math import prod
from typing import Any
from weakref import WeakSet

import numpy as np

from .. import dtypes
from ..collectives import Shape, as_integer
from ..communicator import Communicator
from ..errors import MismatchError, name_ranks
from . import arithmetic, local
from .attributes import fits, naming, ring
from .declarations import Arguments, Gradient, declare, shape_of
from .queueing import keep_gradient

_FORWARD, _BACKWARD = "c_softmax_with_cross_entropy", "c_softmax_with_cross_entropy_grad"

_unevenly_split: WeakSet[Communicator] = WeakSet()
"""Rings on which ranks have differed in their number of classes. The same on all ranks."""


def _labels_a_row(logits: Shape, label: Shape, role: str) -> int:
    if not logits:
        raise ValueError(f"{role} must have an axis of classes, but is a scalar or 0-d")
    if fits(label, logits[:-1]):
        return 1
    if not label or not label[-1] or not fits(label[:-1], logits[:-1]):
        raise ValueError(
            f"label has shape {label}, but {role} of shape {logits} needs {(*logits[:-1], 1)}"
        )
    return label[-1]


def _forward_shapes(arguments: Arguments) -> tuple[Shape, Shape]:
    logits = shape_of(arguments, "logits")
    label = logits[:-1] if arguments["label"] is None else arguments["label"]
    _labels_a_row(logits, label, "logits")
    rows = tuple(map(max, logits[:-1], label))
    return (*rows, logits[-1]), (*rows, 1)


@declare(
    _forward_shapes,
    Gradient(_BACKWARD, receives="loss_grad", saved=("softmax", "label"), output="loss"),
    inputs=("logits", "label"),
    outputs=("softmax", "loss"),
)
def c_softmax_with_cross_entropy(
    logits: Any,
    label: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    rank: int | None = None,
    ignore_index: int = -100,
) -> tuple[Any, Any]:
    """This rank's columns of the softmax over all ranks' classes, and each row's loss.

    Classes are numbered across the ranks in order, and `label` is the same on all. A row with C
    labels has the mean of their losses, in which one equal to `ignore_index` counts as 0.
    """
    comm = ring(_FORWARD, ring_id, nranks, rank)
    try:
        keep_gradient(_FORWARD, logits)
        source, labels = local.adopt(logits, "logits"), local.integers(label, "label")
        dtype, shape = local.floats(source, "logits"), source.data.shape
        ignored = as_integer("ignore_index", ignore_index)
        rows, each = prod(shape[:-1]), _labels_a_row(shape, labels.shape, "logits")
        labels = labels.reshape(rows, each)
        x = local.on_host(source).reshape(rows, shape[-1])
        softmax = np.empty(x.shape, dtype)
        with np.errstate(all="ignore"):
            highest, total = arithmetic.exponentiate(x, softmax)
    except Exception as error:
        comm.reject(_FORWARD, error)
    terms = {
        "the dtype of logits": dtypes.encode(dtype),
        "the leading shape of logits": shape[:-1],
        "ignore_index": ignored,
        "label": f"{each} a row with checksum {zlib.crc32(labels.data)}",
    }
    start, classes = _classes(_FORWARD, comm, shape[-1], terms)
    counted = _counted(_FORWARD, labels, ignored, classes)
    mine = np.zeros((1, 2 + each, rows))
    mine[0, 0], mine[0, 1] = highest, total
    row, which, column = _owned(labels, counted, start, shape[-1])
    mine[0, 2 + which, row] = x[row, column]
    everyone = comm.allgather(mine)
    with np.errstate(all="ignore"):
        peak = everyone[:, 0].max(0)
        whole = (everyone[:, 1] * np.exp(everyone[:, 0] - peak)).sum(0)
        losses = (peak - everyone[:, 2:].sum(0)) + np.log(whole)
        loss = (np.where(counted.T, losses, 0).sum(0) / each).astype(dtype)
        arithmetic.normalize(x, softmax, highest, np.exp(highest - peak) / whole)
    return (
        local.from_host(softmax.reshape(shape), source),
        local.from_host(loss.reshape(*shape[:-1], 1), source),
    )


def _check_loss_grad(softmax: Shape, loss_grad: Shape) -> None:
    rows = softmax[:-1]
    if loss_grad and not fits(loss_grad, rows) and not fits(loss_grad, (*rows, 1)):
        raise ValueError(f"loss_grad has shape {loss_grad}, but the loss has shape {(*rows, 1)}")


def _backward_shape(arguments: Arguments) -> Shape:
    softmax, label = shape_of(arguments, "softmax"), arguments["label"]
    _labels_a_row(softmax, softmax[:-1] if label is None else label, "softmax")
    _check_loss_grad(softmax, arguments["loss_grad"] or ())
    return softmax


@declare(_backward_shape, inputs=("softmax", "label", "loss_grad"), is_local=True)
def c_softmax_with_cross_entropy_grad(
    softmax: Any,
    label: Any,
    loss_grad: Any,
    ring_id: int = 0,
    nranks: int | None = None,
    rank: int | None = None,
    ignore_index: int = -100,
) -> Any:
    """The gradient of this rank's logits. `loss_grad` is shaped as the loss, or one number.

    Local, unless the ring has seen shards of unequal width: then the ranks exchange their widths.
    """
    comm = ring(_BACKWARD, ring_id)
    uneven = comm in _unevenly_split
    try:
        ring(_BACKWARD, ring_id, nranks, rank, is_local=True)
        source, labels = local.adopt(softmax, "softmax"), local.integers(label, "label")
        dtype, shape = local.floats(source, "softmax"), source.data.shape
        ignored = as_integer("ignore_index", ignore_index)
        rows, each = prod(shape[:-1]), _labels_a_row(shape, labels.shape, "softmax")
        upstream = local.on_host(local.adopt(loss_grad, "loss_grad"))
        _check_loss_grad(shape, upstream.shape)
        weight = upstream.astype(np.float64, casting="same_kind").reshape(-1)
    except Exception as error:
        if uneven:
            comm.reject(_BACKWARD, error)
        raise naming(_BACKWARD, error) from None
    width, labels = shape[-1], labels.reshape(rows, each)
    start, classes = (
        _classes(_BACKWARD, comm, width, {}) if uneven else (comm.rank * width, comm.size * width)
    )
    counted = _counted(_BACKWARD, labels, ignored, classes)
    x, result = local.on_host(source).reshape(rows, width), np.empty((rows, width), dtype)
    row, _, column = _owned(labels, counted, start, width)
    repeats: Any = 1
    if each > 1:  # A row may have one class several times.
        places, repeats = np.unique(row * width + column, return_counts=True)
        row, column = np.divmod(places, width)
    weight, share = np.broadcast_to(weight, rows), counted.sum(1) / each
    with np.errstate(all="ignore"):
        arithmetic.scale(x, result, weight * share)
        at_labels = x[row, column].astype(np.float64) * share[row] - repeats / each
        result[row, column] = at_labels * weight[row]
    result[share == 0] = 0  # Even where the row's softmax is NaN.
    return local.from_host(result.reshape(shape), source)


def _classes(name: str, comm: Communicator, width: int, terms: dict[str, Any]) -> tuple[int, int]:
    """This rank's first class and the number of all, if the ranks have the same `terms`."""
    terms = {"the operator": name, **terms}
    digest = zlib.crc32(repr(terms).encode())
    widths, digests = comm.allgather(np.array([[width, digest]])).T.tolist()
    if digests.count(digest) != comm.size:
        raise _mismatch(name, comm.allgather_object(terms), comm.hosts)
    if widths.count(width) != comm.size:
        _unevenly_split.add(comm)
    return sum(widths[: comm.rank]), sum(widths)


def _mismatch(name: str, everyone: list[dict[str, Any]], hosts: tuple[str, ...]) -> MismatchError:
    first = everyone[0]
    what = next(term for term in first if any(each.get(term) != first[term] for each in everyone))
    holders: dict[Any, list[int]] = {}
    for rank, each in enumerate(everyone):
        holders.setdefault(each[what], []).append(rank)
    found = "; ".join(f"{name_ranks(who, hosts)}: {value}" for value, who in holders.items())
    return MismatchError(f"{name}: the ranks differ in {what}, which must be the same. {found}")


def _counted(name: str, labels: np.ndarray, ignored: int, classes: int) -> np.ndarray:
    """Which labels are not ignored. All of those must be classes."""
    counted: np.ndarray = labels != ignored
    if (strays := counted & (labels.view(np.uint64) >= classes)).any():
        raise ValueError(
            f"{name}: label {labels[strays][0]} in row {np.argwhere(strays)[0, 0]} is neither one "
            f"of the {classes} classes nor ignore_index={ignored}"
        )
    return counted


def _owned(
    labels: np.ndarray, counted: np.ndarray, start: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each label that is one of this rank's classes: its row, its place there, its column."""
    columns = labels - start
    row, which = np.nonzero(counted & (columns.view(np.uint64) < width))
    return row, which, columns[row, which]
