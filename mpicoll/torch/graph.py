"""Putting a call into the autograd graph of every rank that takes part in its backward pass."""

from typing import Any

import numpy as np
import torch

from ..communicator import Communicator

ON_HOST = torch.empty(0, device="cpu")
"""What a result is `like` on a rank that has no input."""
_VOTES = (np.zeros(1, bool), np.ones(1, bool))


def is_tracked(x: Any) -> bool:
    """Whether a call on `x` belongs in this rank's graph."""
    return isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()


def tracked_anywhere(comm: Communicator, x: Any) -> Any:
    """None if no rank needs a gradient. Otherwise `x`, or a leaf in its place that needs one.

    A rank that left the call out of its graph would skip a collective in the backward pass.
    """
    if not torch.is_grad_enabled():
        return None
    tracked = is_tracked(x)
    if not comm.allreduce(_VOTES[tracked], "bor")[0]:
        return None
    return x if tracked else torch.empty(0, requires_grad=True)


def detached(value: Any) -> Any:
    """A tensor without its history, and anything else as it is."""
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


def or_empty(result: Any, x: Any) -> Any:
    """Off the root, an empty tensor in place of None, for the backward pass to start from."""
    return x.new_empty(0) if result is None else result


def fitted(grad: Any, shape: Any) -> Any:
    """The gradient of an input of `shape`, from what the adjoint call gave."""
    if grad.shape == shape:
        return grad
    if grad.numel() == shape.numel():
        return grad.reshape(shape)
    # One of the two is empty: the input was not used. The sum keeps the call in a graph of this.
    return grad.sum().expand(shape)
