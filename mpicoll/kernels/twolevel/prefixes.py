"""Scan and exscan, by recursive doubling among the ranks, once they have agreed.

A prefix is a rank's input and the subtree to the left of each of its ancestors. All that is sent
is a copy, so the call needs no closing barrier.
"""

from ..native.programs import IN_OUT, IN_X
from .folding import Folder
from .lengths import Outline
from .routes import Placement
from .tree import Node, Tree
from .writer import Buffer, Extent, Spot, Writer


def write(writer: Writer, placement: Placement, call: Outline, width: int) -> None:
    """Each chunk has `width` elements."""
    itemsize, extent = call.dtype.itemsize, Extent(width, call.block, width)
    x, out = (Spot(Buffer(base, 0, width * itemsize)) for base in (IN_X, IN_OUT))
    writer.copy(x, own := writer.private(width * itemsize), extent, itemsize)
    # An exscan is a scan among all ranks but the first, each with the input of the one before.
    shift = int(not call.collective.prefix)
    leaf, leaves = placement.rank - shift, placement.size - shift
    if shift:
        if leaf + 1 < leaves:
            writer.send(placement.rank + 1, own, extent, itemsize)
        if leaf >= 0:
            writer.receive(
                placement.rank - 1, own := writer.private(width * itemsize), extent, itemsize
            )
        writer.next_phase()
    # In this larger tree no subtree is the root, whose value would be rounded.
    folder = Folder(writer, Tree(range(2 * placement.size)), call)
    known = {Node(leaf, leaf + 1): own}
    prefix = known.copy()
    for level in range((leaves - 1).bit_length()):
        partner = leaf ^ 1 << level
        mine, theirs = (
            Node(i >> level << level, (i >> level) + 1 << level) for i in (leaf, partner)
        )
        itemsize = folder.itemsize(mine)
        if 0 <= partner < leaves and mine.stop <= leaves:
            if level:
                folder.fold(mine, known, extent, total := writer.private(width * itemsize))
                known[mine] = total
            writer.send(partner + shift, known[mine], extent, itemsize)
        if partner >= 0 and theirs.stop <= leaves:
            known[theirs] = writer.private(width * itemsize)
            writer.receive(partner + shift, known[theirs], extent, itemsize)
            if partner < leaf:
                prefix[theirs] = known[theirs]
        writer.next_phase()
    if leaf >= 0:
        tree = Tree(range(leaf + 1))
        Folder(writer, tree, call).fold(tree.root, prefix, extent, out)
