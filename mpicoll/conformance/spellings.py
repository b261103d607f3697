"""The spellings of calls, dtypes and reductions that all commands, and patterns of ids, take."""

import re
from collections.abc import Iterable
from functools import lru_cache

from ..dtypes import REDUCTIONS
from .cases import ALL_CALLS, DTYPES

SHORT_DTYPES = {name: re.sub(r"(?<=.)\D+(?=\d)", "", name) for name in DTYPES}
SHORT_DTYPES |= {"bfloat16": "bf16", "datetime64": "time", "record": "rec"}
"""As the conformance report heads its columns. Numbers count bits."""

_SYNONYMS = [
    *SHORT_DTYPES.items(),
    ("float16", "half", "fp16"),
    ("float32", "float", "fp32"),
    ("float64", "double", "fp64"),
    ("broadcast", "bcast"),
    ("send", "recv", "roundtrip", "pingpong"),
    ("prod", "product"),
    ("avg", "mean"),
]


def resolve(word: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `word` means, whatever its case, underscores and hyphens."""
    word = _bare(word)
    alike = {word}.union(*(group for group in _SYNONYMS if word in group))
    return next((name for name in names if _bare(name) in alike), None)


@lru_cache(maxsize=1024)
def canonical_pattern(pattern: str) -> str:
    """A pattern of case ids, with its calls, dtypes and reductions spelt as ids spell them."""
    words = pattern.strip().lower().split("/")
    return "/".join(resolve(word, [*ALL_CALLS, *DTYPES, *REDUCTIONS]) or word for word in words)


def _bare(word: str) -> str:
    return re.sub("[-_]", "", word.lower())
