"""Building the compiled code once for each kind of processor, and loading it.

The object file is linked by LLVM's loader alone, so a warm start does not import Numba. Building
happens in a child process, out of reach of the program's own Numba settings.
"""

import ctypes
import fcntl
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from textwrap import shorten
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from ...errors import UnavailableError
from .kernel_names import Kernel, every_kernel
from .mapping import memory_file
from .target import ENTRY_PREFIX, processor

_COMPILED = Path(__file__).with_name("compiled")
_RELATIVE_IMPORT = re.compile(r"^from (\.+)([\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_BUILD_SECONDS = 300
_LOCK_SECONDS = 180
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
        llvm.check_jit_execution()  # The linker aborts where memory may not be executable.
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # The older linker maps each section alone, and aborts if two land over 2 GiB apart.
        self._linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        self._linked = builder.export_symbol(every_kernel()[0].symbol).link(self._linker, "mpicoll")
        self._symbols: dict[str, int] = {}
        self._found: list[Any] = []
        self._methods: dict[str, _MethodDefinition] = {}
        # Functions made from it may be called, and are freed, while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def kernel(self, kernel: Kernel) -> int:
        return self._address(kernel.symbol)

    def entry(self, name: str) -> int:
        """The address of entry point `name`."""
        return self._address(ENTRY_PREFIX + name)

    def bind(self, name: str, owner: object) -> Any:
        """Entry point `name` as a built-in function whose `self` is `owner`."""
        method = _MethodDefinition(name.encode(), self.entry(name), _METH_FASTCALL)
        return _new_function(self._methods.setdefault(name, method), owner, None)

    def _address(self, symbol: str) -> int:
        if symbol not in self._symbols:
            # Dropping any result of a look-up, as the loser of a race would, unloads all the code.
            self._found.append(found := self._linker.lookup("mpicoll", symbol))
            self._symbols[symbol] = found[symbol]
        return self._symbols[symbol]


@cache
def load() -> Library:
    """The compiled code, built if it is not in the cache. Raises UnavailableError."""
    folder = _cache_folder()
    if folder is None:
        code = _build()
    else:
        path = folder / f"shm-{_fingerprint()}.o"
        code = _read(path) or _build_once(path)
    try:
        library = Library(code)
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"its kernels do not load: {shorten(str(error), 120)}") from None
    _check_array_layout(library.bind("array_field", None))
    return library


def _check_array_layout(read: Callable[[np.ndarray, int], int]) -> None:
    """Raise unless compiled code finds an array's fields. It follows pointers only at the end."""
    whole = np.zeros((3, 5, 7), np.int16)
    frozen = whole[1]
    frozen.flags.writeable = False
    for array in (whole[1:, ::2], frozen):
        fields = {
            "type": id(np.ndarray),
            "data": array.ctypes.data,
            "ndim": array.ndim,
            "base": id(whole),
            "dtype": id(array.dtype),
            "contiguous flag": array.flags.c_contiguous,
            "writeable flag": array.flags.writeable,
            "shape": array.shape[1],
            "strides": array.strides[1],
        }
        for index, (name, value) in enumerate(fields.items()):
            if read(array, index) != value:
                raise UnavailableError(
                    f"NumPy {np.__version__} on Python {sys.version.split()[0]} does not keep an "
                    f"array's {name} where the kernels read it"
                )


def _fingerprint() -> str:
    layout = object.__basicsize__, tuple.__basicsize__
    facts = repr((processor(), llvmlite.__version__, sys.version_info[:2], layout))
    content = b"".join([facts.encode(), *(text for _, text in sorted(_sources().items()))])
    return blake2b(content, digest_size=_DIGEST_BYTES).hexdigest()


def _sources() -> dict[Path, bytes]:
    """The compiled code's files, and all of the package's that they import, however indirectly."""
    sources: dict[Path, bytes] = {}
    pending = list(_COMPILED.glob("*.py"))
    while pending:
        if (path := pending.pop()) in sources or not path.is_file():
            continue
        sources[path] = path.read_bytes()
        for dots, module, names in _RELATIVE_IMPORT.findall(sources[path].decode()):
            origin = path.parents[len(dots) - 1].joinpath(*module.split("."))
            if not origin.is_dir():
                pending.append(origin.with_suffix(".py"))
                continue
            for name in re.findall(r"(\w+)(?: as \w+)?", names.partition("#")[0]):
                places = origin / f"{name}.py", origin / name / "__init__.py"
                pending.append(next(filter(Path.is_file, places), origin / "__init__.py"))
    return sources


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
    lock_file = path.with_suffix(".lock")
    try:
        lock = os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError:  # The disk is full.
        return _build()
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
        with suppress(OSError):
            lock_file.unlink()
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
    with open(memory_file("mpicoll-build"), "rb") as output:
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
