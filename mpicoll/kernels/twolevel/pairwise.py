"""Large moves in which each part has one receiver, so that a host has nothing to reduce."""

from ..native.programs import IN_OUT, IN_X
from .lengths import IS_IN_PLACE, Outline, Stretch
from .routes import Placement
from .writer import Buffer, Extent, Spot, Writer

PHASES = 2


def write(writer: Writer, placement: Placement, call: Outline, width: int) -> None:
    """Move `width` bytes of each part in a chunk: by shared memory on the host, else by MPI."""
    rank, size = placement.rank, placement.size
    seats = {mate: seat for seat, mate in enumerate(placement.mates)}
    others = [(rank + step) % size for step in range(1, size)]
    remote = [peer for peer in others if peer not in seats]
    local = [peer for peer in others if peer in seats]
    boxes = {mate: writer.room_of(mate, len(seats) * width, PHASES) for mate in seats if local}

    def locate(base: int, part: Stretch) -> tuple[Spot, Extent]:
        extent = Extent(width if part.length else 0, part.length, width)
        return Spot(Buffer(base, part.start, width)), extent

    for peer in remote:
        source, extent = locate(IN_X, call.sends[peer])
        if call.collective.splits and call.collective.joins:
            # In place, the peer's part is about to land on this one.
            spare, saved = writer.private(width), extent._replace(width=IS_IN_PLACE * width)
            writer.copy(source, spare, saved, 1)
            writer.send(peer, spare, saved, 1)
            extent = extent._replace(width=width - saved.width)
        writer.send(peer, source, extent, 1)
    for peer in reversed(remote):
        writer.receive(peer, *locate(IN_OUT, call.receives[peer]), 1)
    for peer in local:
        source, extent = locate(IN_X, call.sends[peer])
        writer.copy(source, boxes[rank].plus(seats[peer] * width), extent, 1)
    writer.copy(locate(IN_X, call.sends[rank])[0], *locate(IN_OUT, call.receives[rank]), 1)
    writer.next_phase(publish=True)
    for peer in local:
        writer.copy(boxes[peer].plus(seats[rank] * width), *locate(IN_OUT, call.receives[peer]), 1)


def write_combined(writer: Writer, placement: Placement, call: Outline) -> None:
    """An alltoall of short blocks, as one message for each pair of hosts. Blocks are padded.

    The ranks of a host share out the other hosts. A message holds its blocks sender by sender.
    """
    hosts, home, seat, block = placement.hosts, placement.host, placement.local_rank, call.block
    seats = len(placement.mates)
    outboxes = [writer.shared(block * seats * len(ranks), 1) for ranks in hosts]
    inboxes = [
        outboxes[host] if host == home else writer.shared(block * seats * len(ranks), 1)
        for host, ranks in enumerate(hosts)
    ]
    for outbox, ranks in zip(outboxes, hosts, strict=True):
        parts = enumerate((call.sends[rank] for rank in ranks), seat * len(ranks))
        runs = ((part.start, block * index, part.length) for index, part in parts)
        writer.copy_runs(Spot(Buffer(IN_X, 0)), outbox, runs)
    writer.next_phase(publish=True)
    for host in ((home + step) % len(hosts) for step in range(1, len(hosts))):
        if host % seats == seat:
            peer, extent = hosts[host][home % len(hosts[host])], Extent(block * len(hosts[host]))
            writer.receive(peer, inboxes[host], extent, seats)
            writer.send(peer, outboxes[host], extent, seats)
    writer.next_phase()
    writer.next_phase(publish=True)
    for inbox, ranks in zip(inboxes, hosts, strict=True):
        parts = enumerate(call.receives[rank] for rank in ranks)
        runs = ((block * (index * seats + seat), *part) for index, part in parts)
        writer.copy_runs(inbox, Spot(Buffer(IN_OUT, 0)), runs)
