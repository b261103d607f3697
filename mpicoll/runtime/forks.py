"""Keeping a forked child of a rank from finalising the MPI that it shares with its parent."""

import ctypes
from pathlib import Path

_SEARCHED_WORDS = 8192
"""Python's runtime state is larger than this, and has its exit functions near the start."""
_MOST_EXIT_FUNCTIONS = 32


def disarm_finalizer(extension: str) -> None:
    """Cancel the C exit functions that the extension module in file `extension` has registered.

    If mpi4py started MPI, its exit function calls MPI_Finalize, and neither it nor Python has a
    way to take that back. Leaving by os._exit instead would lose the exit status and unflushed
    files. So a harmless function is registered, to find Python's list, and put in their place.
    """
    harmless = ctypes.cast(ctypes.CDLL(None).getppid, ctypes.c_void_p)
    if ctypes.pythonapi.Py_AtExit(harmless):
        return
    state = (ctypes.c_size_t * _SEARCHED_WORDS).in_dll(ctypes.pythonapi, "_PyRuntime")
    if harmless.value not in (words := list(state)):
        return
    last, code = words.index(harmless.value), _code_of(extension)
    for i in range(max(last - _MOST_EXIT_FUNCTIONS, 0), last):
        if any(words[i] in span for span in code):
            state[i] = words[last]


def _code_of(file: str) -> list[range]:
    name = str(Path(file).resolve())
    spans = [
        line.split()[0].split("-")
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith(name) and "x" in line.split()[1]
    ]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
