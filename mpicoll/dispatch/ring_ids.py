"""The ids of this process's open rings. No lock guards them, as a finalizer may come in at will."""

_in_use: dict[int, object] = {}
_next_id = 1


def next_id() -> int:
    """An id above all that this process has used."""
    return _next_id


def claim_id(ring_id: int) -> bool:
    """Take `ring_id`, unless another ring has it."""
    global _next_id
    _next_id = max(_next_id, ring_id + 1)
    return _in_use.setdefault(ring_id, claim := object()) is claim


def claim_new_id() -> int:
    while not claim_id(ring_id := _next_id):
        pass
    return ring_id


def release_id(ring_id: int) -> None:
    _in_use.pop(ring_id, None)
