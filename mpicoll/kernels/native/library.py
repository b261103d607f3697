"""Building the compiled code once for each kind of processor, and loading it.

The object file is linked by LLVM's loader alone, so a warm start does not import Numba. Building
happens in a child process, out of reach of the program's own Numba settings.
"""

import ctypes
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ... import dtypes
from ...errors import UnavailableError
from ...transport import matching, state
from .kernel_names import Kernel, every_kernel

ENTRY_PREFIX = "mpicoll_entry_"
ENTRIES = (
    *("attempt", "replay", "replay_in_turn", "call_key", "rows_key"),
    *("poll", "push", "pull", "exchange", "exchange_pickles", "layout_key"),
    *("survey", "locate", "pack", "unpack"),
)
_BUILD_SECONDS = 300
_LOCK_SECONDS = 60
_DIGEST_BYTES = 16
_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class Library:
    def __init__(self, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in (*(ENTRY_PREFIX + n for n in ENTRIES), *(k.symbol for k in every_kernel())):
            builder.export_symbol(symbol)
        self._linker = llvm.create_lljit_compiler(suppress_errors=True)
        self._symbols = builder.link(self._linker, "mpicoll")
        self._methods = {
            name: _MethodDefinition(
                name.encode(), self._symbols[ENTRY_PREFIX + name], _METH_FASTCALL
            )
            for name in ENTRIES
        }
        # Functions made from it may be called, and are freed, while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def kernel(self, kernel: Kernel) -> int:
        return int(self._symbols[kernel.symbol])

    def bind(self, name: str, owner: object) -> Any:
        """Entry point `name` as a built-in function whose `self` is `owner`."""
        return _new_function(self._methods[name], owner, None)


def processor() -> tuple[str, str, str]:
    """LLVM's triple, name and features for this machine."""
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@cache
def load() -> Library:
    folder = _cache_folder()
    if folder is None:
        return Library(_build())
    path = folder / f"shm-{_fingerprint()}.o"
    return Library(_read(path) or _build_once(path))


def _fingerprint() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources += [Path(str(module.__file__)) for module in (dtypes, matching, state)]
    facts = repr((processor(), llvmlite.__version__, sys.version_info[:2], object.__basicsize__))
    content = b"".join([facts.encode(), *(source.read_bytes() for source in sources)])
    return blake2b(content, digest_size=_DIGEST_BYTES).hexdigest()


def _cache_folder() -> Path | None:
    """The first usual place that only this user can write to, since what it holds is run."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    spare = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"mpicoll-{os.geteuid()}")
    for name in (os.environ.get("MPICOLL_CACHE_DIR") or os.path.join(home, "mpicoll"), spare):
        with suppress(OSError):
            (folder := Path(name)).mkdir(0o700, parents=True, exist_ok=True)
            mine = {folder.lstat().st_uid, folder.stat().st_uid} == {os.geteuid()}
            if mine and not folder.stat().st_mode & 0o022 and os.access(folder, os.W_OK):
                return folder
    return None


def _digest(code: bytes) -> bytes:
    return blake2b(code, digest_size=_DIGEST_BYTES).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[:-_DIGEST_BYTES]
    return code if _digest(code) == stored[-_DIGEST_BYTES:] else None


def _build_once(path: Path) -> bytes:
    """Build, unless a process that started earlier does. The lock only saves work."""
    lock = os.open(path.parent, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while _is_taken(lock) and time.monotonic() < deadline:
            time.sleep(0.05)
        if (code := _read(path)) is None:
            code = _build()
            with suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                (draft := Path(scratch, path.name)).write_bytes(code + _digest(code))
                draft.replace(path)
        return code
    finally:
        os.close(lock)


def _is_taken(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # Some cluster file systems have no locks.
    return False


def _build() -> bytes:
    environment = {name: v for name, v in os.environ.items() if not name.startswith("NUMBA_")}
    # The linked whole is optimised once, in place of each function and again in each caller.
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with open(os.memfd_create("mpicoll-build"), "rb") as output:
        descriptor = output.fileno()
        command = ["-P", "-m", f"{__package__}.compiled.build", f"/proc/self/fd/{descriptor}"]
        child = subprocess.run(
            [sys.executable, *command],
            env=environment,
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_BUILD_SECONDS,
        )
        if child.returncode:
            last_words = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
            raise UnavailableError(f"its kernels do not compile: {last_words}")
        return output.read()
