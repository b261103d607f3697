"""Writing the steps that reduce subtrees to a larger one."""

from collections.abc import Mapping

from ... import dtypes
from ..native import kernel_names, library
from ..native.kernel_names import Kernel
from .lengths import Amount, Outline
from .tree import Node, Tree
from .writer import Extent, Spot, Writer


def order_matters(call: Outline) -> bool:
    """Whether `call` rounds, so that only the contract's order gives its bits."""
    rounds = call.dtype in dtypes.FLOATS or call.dtype in dtypes.COMPLEXES
    return rounds and call.reduction in ("sum", "prod", "avg")


def partial_dtype(call: Outline) -> dtypes.DType:
    """The dtype of a subtree's value. A leaf and the root have that of the call."""
    return dtypes.accumulator(call.dtype) if order_matters(call) else call.dtype


class Folder:
    def __init__(self, writer: Writer, tree: Tree, call: Outline) -> None:
        assert call.reduction is not None
        self._writer, self._tree = writer, tree
        self._dtype, self._wide, self._reduction = call.dtype, partial_dtype(call), call.reduction
        self._temporaries: dict[tuple[Amount, Amount, int], Spot] = {}

    def itemsize(self, node: Node) -> int:
        return (self._dtype if node.is_leaf or node == self._tree.root else self._wide).itemsize

    def fold(
        self,
        node: Node,
        values: Mapping[Node, Spot],
        extent: Extent,
        target: Spot,
        twin: Spot | None = None,
    ) -> None:
        """Put the value of `node` at `target` and `twin`, given `values` for all its leaves."""
        twin = twin or target
        if node in values:
            for each in {target, twin}:
                self._writer.copy(values[node], each, extent, self.itemsize(node))
        elif node != self._tree.root:
            self._combine(node, values, extent, 0, target)
        elif self._wide == self._dtype:
            self._combine(node, values, extent, 0, target, twin)
        elif node.stop == 2:
            left, right = (values[child] for child in self._tree.children(node))
            kernel = kernel_names.reducing(self._dtype, self._reduction)
            self._apply(kernel, self._dtype, (left, right, target, twin), extent)
        else:
            total = self._operand(node, values, extent, 0)
            narrow = kernel_names.conversions(self._dtype)[1]
            self._apply(narrow, self._wide, (total, total, target, twin), extent)

    def _combine(
        self,
        node: Node,
        values: Mapping[Node, Spot],
        extent: Extent,
        depth: int,
        target: Spot,
        twin: Spot | None = None,
    ) -> None:
        left, right = (
            self._operand(child, values, extent, depth + side)
            for side, child in enumerate(self._tree.children(node))
        )
        is_partial_sum = self._reduction == "avg" and node != self._tree.root
        kernel = kernel_names.reducing(self._wide, "sum" if is_partial_sum else self._reduction)
        self._apply(kernel, self._wide, (left, right, target, twin or target), extent)

    def _operand(self, node: Node, values: Mapping[Node, Spot], extent: Extent, depth: int) -> Spot:
        """The value of `node` in the partial dtype. It uses temporaries from `depth` on."""
        if node in values and self.itemsize(node) == self._wide.itemsize:
            return values[node]
        key = (self._writer.phase, extent.width, depth)
        if key not in self._temporaries:
            self._temporaries[key] = self._writer.private(extent.width * self._wide.itemsize)
        spot = self._temporaries[key]
        if node in values:
            widen = kernel_names.conversions(self._dtype)[0]
            self._apply(widen, self._dtype, (values[node], values[node], spot, spot), extent)
        else:
            self._combine(node, values, extent, depth, spot)
        return spot

    def _apply(
        self, kernel: Kernel, dtype: dtypes.DType, spots: tuple[Spot, ...], extent: Extent
    ) -> None:
        scale = dtype.itemsize // kernel.source.itemsize
        self._writer.apply(
            library.load().kernel(kernel), spots, extent, scale, self._tree.root.stop
        )
