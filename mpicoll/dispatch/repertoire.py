"""The plans that a ring remembers, and teaching them to its fast path."""

from typing import Any

from ..arrays import ARRAY, CPU, Operand
from ..collectives import UNKNOWN, Collective
from ..kernels.registry import Backends
from ..transport.ring import Ring
from .plans import Plan
from .requests import Options, Request, sign

_MOST_PLANS = 1024
_MOST_LESSONS = 4
"""Equal arguments can be different objects, each of which the fast path has to learn."""
_MOST_PIECES = 4096
"""Of interleaved blocks, for the fast path to regroup. NumPy is faster at more and shorter ones."""


class Repertoire:
    def __init__(self, ring: Ring, backends: Backends) -> None:
        self.plans: dict[Any, Plan] = {}
        """By `key_of` the arguments, the plan that last ran them."""
        self._ring, self._backends = ring, backends
        self._shortcuts = backends.channel.shortcuts
        self._counts_seen: dict[tuple[int, ...], tuple[int, ...]] = {}

    def known_counts(self, counts: Any) -> Any:
        """The object that stands for `counts` on the fast path, which goes by identity."""
        return self._counts_seen.get(counts, counts) if type(counts) is tuple else counts

    def describe(self, signature: int, request: Request) -> None:
        """Keep `request` for the messages that show a rank's last calls."""
        if len(self._ring.descriptions) > 2 * _MOST_PLANS:
            self.forget()
        self._ring.descriptions[signature] = request

    def note(
        self, key: Any, plan: Plan, source: Operand | None, out: Any, options: Options
    ) -> None:
        """Remember that `plan` has run these arguments."""
        is_new = self.plans.get(key) is not plan
        if is_new and key is not None:
            if len(self.plans) >= _MOST_PLANS:
                self.forget()
            if key in self.plans:
                for call in self.plans[key].call, *self.plans[key].tiles.values():
                    self._shortcuts.unlearn(call)
            self.plans[key] = plan
        if plan.lessons < _MOST_LESSONS:
            self._teach(plan, source, out, options, is_new)

    def forget(self) -> None:
        """Drop all plans. Local, since a plan is only ever a proposal."""
        self.plans.clear()
        self._counts_seen.clear()
        self._shortcuts.forget()
        self._ring.prune_descriptions()

    def _teach(
        self, plan: Plan, source: Operand | None, out: Any, options: Options, is_new: bool
    ) -> None:
        """Hand a call to the fast path once it has come twice, or at once if its rows may vary."""
        call, request, label = plan.call, plan.request, options.label
        collective, x = call.collective, None if source is None else source.data
        # Off the root, only mpicoll's own arrays are sure to have the rows that the root's have.
        any_rows = label or (collective.uneven and not collective.from_root)
        if is_new and not any_rows:
            return
        plan.lessons += 1
        on_channel = request.device == CPU and (label or self._backends.channel_runs_host_calls)
        if not on_channel or request.form != ARRAY:
            return
        if plan.outer > 1:
            if call.block not in plan.tiles or plan.outer * self._ring.size > _MOST_PIECES:
                return
            call = plan.tiles[call.block]
        name, root = label or collective, options.root
        if any_rows and request.shape:
            row = request.shape[1:]
            pattern = request._replace(shape=(UNKNOWN, *row), counts=None)
            signature = sign(pattern.essence(), UNKNOWN)
            if self._shortcuts.learn_rows((name, x, out, None, root, 0), call, row, signature):
                self._ring.descriptions[signature] = pattern
                return
        if not is_new:
            counts = options.counts and self._counts_seen.setdefault(options.counts, options.counts)
            arguments = (name, x, out, counts or options.op, root, options.axis)
            self._shortcuts.learn(arguments, call, plan.shape, plan.outer)


def key_of(
    collective: Collective,
    options: Options,
    source: Operand | None,
    target: Operand | None,
    device: str | None,
    ordinal: int | None,
) -> Any:
    """What tells calls apart, or None where an argument is too odd to be hashed."""
    x = source and (source.data.shape, source.data.dtype, source.device, source.form)
    out = target and (target.data.shape, target.data.dtype)
    key = (collective, options, type(options.root), type(options.axis), x, out, device, ordinal)
    try:
        hash(key)
    except TypeError:
        return None
    return key
