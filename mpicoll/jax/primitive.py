"""The one JAX primitive behind all collectives, and its rule for each transformation."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import effects  # JAX has no public way to declare an effect as ordered.
from jax.core import ShapedArray
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir

from .. import runtime
from ..errors import UnavailableError
from ..gradients.collective import CollectiveCall
from .running import prepared, twin_of, view

_TARGET = "mpicoll_collective"
_PLACES_KEPT = 32
"""How many sets of buffers a compiled call keeps its views of."""


class _Communication(Effect):
    """Keeps calls in program order, also those whose result a rank does not use."""


_EFFECT = _Communication()
for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _kinds.add_type(_Communication)

collective_p = Primitive("mpicoll")
"""Makes `call`, for a derivative of some `order`. Only an allreduce has several operands."""
collective_p.multiple_results = True


def _results(xs: Sequence[Any], call: CollectiveCall) -> list[Any]:
    return [ShapedArray(call.result_shapes([x.shape])[0], x.dtype) for x in xs]


@collective_p.def_effectful_abstract_eval
def _abstract(*xs: Any, call: CollectiveCall, order: int) -> Any:
    return _results(xs, call), {_EFFECT}


@collective_p.def_impl
def _eagerly(*xs: Any, call: CollectiveCall, order: int) -> list[Any]:
    jax.effects_barrier()
    arrays = [np.asarray(x) for x in xs]
    outs = [np.empty(each.shape, each.dtype) for each in _results(arrays, call)]
    prepared(call, order, arrays, outs)()
    return list(jax.device_put(outs))


@cache
def _register() -> Any:
    """Compile the handler, which only a program that uses jit needs. Gives its `report`."""
    from .handler import handler, report

    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return report


def _lower(ctx: Any, *operands: Any, call: CollectiveCall, order: int) -> Any:
    MPI = runtime.load_mpi()
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UnavailableError(
            "compiled calls run on XLA's threads, so MPI must be started with MPI_THREAD_MULTIPLE, "
            "as mpi4py does by default"
        )
    twin_of(call.comm)  # Now, as it takes a call on the program's own ring.
    arrays = (*ctx.avals_in, *ctx.avals_out)

    @lru_cache(_PLACES_KEPT)
    def prepare(addresses: bytes) -> Any:
        views = list(map(view, np.frombuffer(addresses, np.uintp).tolist(), arrays))
        return prepared(call, order, views[: len(views) // 2], views[len(views) // 2 :])

    pair = prepare, _register()
    # The executable owns its callbacks. With one, it also runs on the calling thread if its
    # arguments are ready, so that an error is raised by the very call that met it.
    ctx.module_context.add_host_callback(lambda: pair)
    (token,) = jax.make_jaxpr(jax.lax.create_token)().out_avals
    with_token = ctx.replace(avals_in=(*ctx.avals_in, token), avals_out=(*ctx.avals_out, token))
    *results, after = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True)(
        with_token, *operands, ctx.tokens_in.get(_EFFECT), pair=np.int64(id(pair))
    )
    ctx.set_tokens_out(mlir.TokenSet({_EFFECT: after}))
    return results


def _jvp(xs: Any, tangents: Any, *, call: CollectiveCall, order: int) -> Any:
    if (reason := call.lacks_gradient) is not None:
        raise ValueError(f"{call.name}: {reason}; pass jax.lax.stop_gradient(x)")
    results = collective_p.bind(*xs, call=call, order=order)
    inexact = [jnp.issubdtype(y.dtype, jnp.inexact) for y in results]
    moving = [ad.instantiate_zeros(t) for t, kept in zip(tangents, inexact, strict=True) if kept]
    moved = iter(collective_p.bind(*moving, call=call, order=order + 1) if moving else ())
    return results, [
        next(moved) if kept else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, kept in zip(results, inexact, strict=True)
    ]


def _transpose(cotangents: Any, *xs: Any, call: CollectiveCall, order: int) -> list[Any]:
    # A rank whose cotangent is zero still has to take part.
    grads = [ad.instantiate_zeros(each) for each in cotangents]
    shape = (xs[0].aval if ad.is_undefined_primal(xs[0]) else xs[0]).shape

    def apply(adjoint: CollectiveCall, grad: Any) -> Any:
        return collective_p.bind(grad, call=adjoint, order=order)[0]

    if len(xs) > 1:
        results = collective_p.bind(*grads, call=call.adjoint(shape), order=order)
    else:
        results = [call.pull_back(grads, shape, (), apply)]
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(xs, results, strict=True)]


def _batch(xs: Any, dims: Any, *, call: CollectiveCall, order: int) -> Any:
    if call.collective.splits or call.collective.joins:
        call, places = call.with_trailing_axis(), [xs[0].ndim - 1]
    else:
        places = [None if dim is None else 0 for dim in dims]
    moved = (
        x if dim is None else jnp.moveaxis(x, dim, place)
        for x, dim, place in zip(xs, dims, places, strict=True)
    )
    return collective_p.bind(*moved, call=call, order=order), places


mlir.register_lowering(collective_p, _lower, platform="cpu")
ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose
batching.primitive_batchers[collective_p] = _batch
