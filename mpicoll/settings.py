"""A ring's settings, from arguments and MPICOLL_* variables."""

import math
import os
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

SMALLEST_CHUNK = 64


class _Unset:
    def __repr__(self) -> str:
        return "<default>"


UNSET: Any = _Unset()


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    timeout: float | None = 1800.0
    fallback: bool = True
    chunk_bytes: int | None = None
    """An upper bound on every chunk, so that tests cross each boundary with little data."""
    device_order: str = "exact"
    """Who orders the float sums of device arrays: mpicoll ("exact") or the "vendor"."""
    radix: int | None = None
    """Forces trees of this fan-in on meetings and farewells, so tests cover them on few ranks."""

    @classmethod
    def from_environment(cls) -> "Settings":
        """The defaults, as the environment replaces them."""
        settings = cls()
        if text := _variable("MPICOLL_BACKEND"):
            settings = settings.given(backend=text)
        if text := _variable("MPICOLL_DEVICE_ORDER"):
            settings = settings.given(device_order=text)
        if text := _variable("MPICOLL_TIMEOUT"):
            try:
                settings = settings.given(timeout=None if text == "none" else float(text))
            except ValueError:
                raise ValueError(
                    f"MPICOLL_TIMEOUT must be a positive number of seconds or none, got {text!r}"
                ) from None
        return settings.refreshed()

    def refreshed(self) -> "Settings":
        """These settings with the chunk bound and radix that the environment gives now."""
        text = _variable("MPICOLL_CHUNK_BYTES")
        if text and not (text.isdecimal() and int(text) >= SMALLEST_CHUNK):
            raise ValueError(
                f"MPICOLL_CHUNK_BYTES must be a whole number from {SMALLEST_CHUNK}, got {text!r}"
            )
        if (radix := _variable("MPICOLL_RADIX")) not in ("", "2", "4", "8", "16"):
            raise ValueError(f"MPICOLL_RADIX must be 2, 4, 8 or 16, got {radix!r}")
        return self._with(
            chunk_bytes=int(text) if text else None, radix=int(radix) if radix else None
        )

    def given(
        self,
        backend: Any = UNSET,
        timeout: Any = UNSET,
        fallback: Any = UNSET,
        device_order: Any = UNSET,
    ) -> "Settings":
        """These settings with the arguments that the caller gave."""
        if backend is not UNSET and not isinstance(backend, str):
            raise TypeError(f"backend must be a name, got {backend!r}")
        return self._with(
            backend=self.backend if backend is UNSET else backend.strip().lower(),
            timeout=self.timeout if timeout is UNSET else check_timeout(timeout),
            fallback=self.fallback if fallback is UNSET else bool(fallback),
            device_order=self.device_order if device_order is UNSET else _order(device_order),
        )

    def chunk(self, usual: int) -> int:
        """The size in bytes of a chunk that is normally `usual`, a multiple of 64."""
        return max(min(usual, self.chunk_bytes or usual) // 64 * 64, SMALLEST_CHUNK)

    def _with(self, **values: Any) -> "Settings":
        return self if values.items() <= vars(self).items() else replace(self, **values)


def check_timeout(timeout: Any) -> float | None:
    """`timeout` in seconds, or None for no limit."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, or None for no limit; got {timeout}")
    return None if math.isinf(timeout) else float(timeout)


def _order(value: Any) -> str:
    if (order := str(value).strip().lower()) not in ("exact", "vendor"):
        raise ValueError(
            f"device_order (or MPICOLL_DEVICE_ORDER) must be 'exact' or 'vendor', got {value!r}"
        )
    return order


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
