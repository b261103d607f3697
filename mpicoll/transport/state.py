"""The words of a ring's state that both Python and the compiled fast path use, under the GIL."""

GATE = 0
"""How many reasons there are to keep collectives off the fast path."""
COMPILED = 1
"""1 while a thread is in a collective on the fast path."""
ABANDONED = 2
"""1 once an exception has taken this rank out of compiled code in mid-call."""
DISAGREED = 3
"""1 when the fast path has met the other ranks in vain, so that the next step is to compare."""
MAIL = 4
"""Non-zero while messages are under way."""
CALLS = 5
"""How many agreements this rank has entered."""
SHUT = 6
"""1 once the ring is closed or broken."""
HAS_WAITED = 7
"""1 if the program has waited or polled for queued work since a call last began early in vain."""
WORDS = HAS_WAITED + 1

NO_PLAN = 0
"""The signature of a rank that proposes nothing, and so has all ranks compare their requests."""
