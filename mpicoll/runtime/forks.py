"""Keeping a forked child of a rank from finalising the MPI that it shares with its parent.

mpi4py finalises in a C exit function, and neither it nor Python has a way to take that back.
Leaving by os._exit would lose the exit status and unflushed files. So Python's list of such
functions is found by adding two harmless ones, and is changed only if it looks as expected.
"""

import ctypes
import struct
from ctypes import POINTER, byref, c_char_p, c_size_t, c_void_p

_MOST_EXIT_FUNCTIONS = 32
_WORD = ctypes.sizeof(c_void_p)
_RTLD_DL_SYMENT = 1
_SYMBOL_SIZE = 2
"""Which word of an ELF symbol holds its size."""

_libc = ctypes.CDLL(None)


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("start", c_void_p))


def can_disarm() -> bool:
    """Whether `disarm_finalizer` works in this Python."""
    return bool(_exit_functions())


def disarm_finalizer(extension: str) -> None:
    """Cancel the C exit functions that the extension module in file `extension` has registered."""
    for address in (addresses := _exit_functions()):
        function, info = c_void_p.from_address(address), _DlInfo()
        if not _libc.dladdr(function, byref(info)):  # The word before the list.
            return
        if info.file.decode(errors="surrogateescape") == extension:
            function.value = c_void_p.from_address(addresses[0]).value


def _exit_functions() -> range:
    """Where Python's list may lie, backwards from a harmless function that is now at its end."""
    try:
        state = c_void_p(ctypes.addressof(c_void_p.in_dll(ctypes.pythonapi, "_PyRuntime")))
        symbol = POINTER(c_size_t)()
        if not _libc.dladdr1(state, byref(_DlInfo()), byref(symbol), _RTLD_DL_SYMENT) or not symbol:
            return range(0)
    except (ValueError, AttributeError):
        return range(0)
    marks = [ctypes.cast(function, c_void_p) for function in (_libc.getppid, _libc.getegid)]
    if any(ctypes.pythonapi.Py_AtExit(mark) for mark in marks):
        return range(0)
    pair = struct.pack("PP", *(mark.value for mark in marks))
    offset = ctypes.string_at(state, symbol[_SYMBOL_SIZE]).rfind(pair)
    start = state.value or 0
    return range(start + offset, start - 1, -_WORD)[:_MOST_EXIT_FUNCTIONS]
