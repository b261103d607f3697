"""The types in the Communicator's signatures."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, TypeAlias

import numpy as np


class Shaped(Protocol):
    """An array of any library."""

    @property
    def shape(self) -> Any: ...


if TYPE_CHECKING:
    from typing_extensions import Buffer, TypeVar

    Array: TypeAlias = Shaped | Buffer | complex
    # A rank that passes no array gets one of NumPy's.
    A = TypeVar("A", bound=Array, default=np.ndarray)
else:
    from typing import TypeVar

    Array = Shaped | complex
    A = TypeVar("A", bound=Array)

Arrays: TypeAlias = Iterable[Array] | Mapping[Any, Array]
Index: TypeAlias = SupportsIndex
Counts: TypeAlias = Iterable[SupportsIndex] | None
Yes: TypeAlias = Literal[True]
No: TypeAlias = Literal[False]
