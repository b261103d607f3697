"""Large moves in which each part has one receiver, so that a host has nothing to combine."""

from ...backend import Call
from ..channel import swaps_blocks
from ..native.programs import IN_OUT, IN_X
from .routes import Placement
from .writer import Buffer, Extent, Spot, Writer

PHASES = 2


def write(writer: Writer, placement: Placement, call: Call, width: int) -> None:
    """Move `width` bytes of each part in a chunk: by shared memory on the host, else by MPI."""
    rank, size, itemsize = placement.rank, placement.size, call.dtype.itemsize
    seats = {mate: seat for seat, mate in enumerate(placement.mates)}
    boxes = writer.shared(len(seats) ** 2 * width if len(seats) > 1 else 0, PHASES)

    def box(sender: int, receiver: int) -> Spot:
        return boxes.plus((seats[sender] * len(seats) + seats[receiver]) * width)

    def locate(base: int, part: slice) -> tuple[Spot, Extent]:
        length = (part.stop - part.start) * itemsize
        spot = Spot(Buffer(base, part.start * itemsize, width))
        return spot, Extent(min(width, length), length, width)

    others = [(rank + step) % size for step in range(1, size)]
    remote = [peer for peer in others if peer not in seats]
    local = [peer for peer in others if peer in seats]
    may_be_in_place = swaps_blocks(call)
    for peer in remote:
        source, extent = locate(IN_X, call.sends[peer])
        if may_be_in_place:
            # In place, the peer's part is about to land on this one.
            writer.copy(source, source := writer.private(extent.width), extent, 1)
        writer.send(peer, source, extent, 1)
    for peer in reversed(remote):
        writer.receive(peer, *locate(IN_OUT, call.receives[peer]), 1)
    for peer in local:
        source, extent = locate(IN_X, call.sends[peer])
        writer.copy(source, box(rank, peer), extent, 1)
    writer.copy(locate(IN_X, call.sends[rank])[0], *locate(IN_OUT, call.receives[rank]), 1)
    writer.next_phase(publish=True)
    for peer in local:
        writer.copy(box(peer, rank), *locate(IN_OUT, call.receives[peer]), 1)
