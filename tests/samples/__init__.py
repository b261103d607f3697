"""Files of format version 1, as release 0.1.0 wrote and read them. Never regenerate them."""

from pathlib import Path

SAMPLES = Path(__file__).parent


def keys_of(value):
    """The layout of a JSON document: each path of keys in it."""
    if isinstance(value, dict):
        return {(key, *rest) for key, each in value.items() for rest in {(), *keys_of(each)}}
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()
