"""The mailbox over a link that fails."""

import numpy as np
import pytest

from mpicoll.transport import state
from mpicoll.transport.mailbox import Envelope, Mailbox, Receive

ENVELOPE = Envelope(tag=7, nbytes=8, layout=b"")


class FailingLink:
    def __init__(self, *arrivals):
        self.arrivals = list(arrivals)

    def poll(self):
        return self.arrivals.pop() if self.arrivals else None

    def post(self, *_):
        yield False
        raise ConnectionError("in mid-transfer")

    fetch = post


@pytest.mark.parametrize("sending", [True, False])
def test_a_transfer_that_has_raised_never_counts_as_done(sending):
    link = FailingLink() if sending else FailingLink((1, ENVELOPE))
    mailbox = Mailbox(0, [link, link], [0] * state.WORDS)
    if sending:
        pending = mailbox.send(1, ENVELOPE, np.arange(8, dtype="u1"))
    else:
        mailbox.receive(pending := Receive(1, ENVELOPE.tag, lambda *_: None))
        mailbox.progress(False)
    with pytest.raises(ConnectionError):
        mailbox.progress(False)
    assert not mailbox.progress(False) and not pending.done
