"""Stand-ins for the vendors' libraries, with their ABIs. machine.h says how strict they are."""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
FILES = {
    "cuda": ["libcudart.so.13", "libcuda.so.1", "libnccl.so.2"],
    "rocm": ["libamdhip64.so.6", "librccl.so.1"],
    "mlu": ["libcnrt.so", "libcncl.so"],
    "xpu": ["libxpurt.so", "libbkcl.so"],
}
VENDORS = list(FILES)
_MACHINE = ["runtime", "collectives", "arithmetic"]


def gpu_host(vendor="cuda"):
    """The start of a program that is to find CuPy, and PyTorch's build for the vendor's GPUs."""
    return f"from tests.standins import frameworks; frameworks.pretend_gpu_host({vendor!r})\n"


def nvidia_folder(name):
    """Where NVIDIA's wheel put `name`: "nccl" or "cu13"."""
    return Path(next(iter(pytest.importorskip(f"nvidia.{name}").__path__)))


@cache
def folder(vendor):
    """The folder with the vendor's libraries. They are built once for each source text."""
    headers = [HERE / "include"]
    if vendor == "cuda":
        headers += [nvidia_folder(name) / "include" for name in ("nccl", "cu13")]
        if not (headers[-1] / "crt").exists():  # PyTorch's build for CUDA brings only the others.
            pytest.skip("could not import 'nvidia-cuda-crt'")
    sources = sorted([*HERE.glob("*.cpp"), *HERE.rglob("*.h")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    build = HERE.parents[1] / "build" / f"standins-{digest}"
    build.mkdir(parents=True, exist_ok=True)
    root = build / vendor

    def compiled(name):
        if not (output := build / f"{name}.o").exists():
            options = ["-std=c++17", "-O1", "-fPIC", "-c", *(f"-I{each}" for each in headers)]
            subprocess.run(["c++", *options, HERE / f"{name}.cpp", "-o", output], check=True)
        return output

    with open(build / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "lib" / FILES[vendor][-1]).exists():
            with ThreadPoolExecutor(2) as pool:
                objects = list(pool.map(compiled, [*_MACHINE, vendor]))
            shutil.copytree(HERE / "include", root / "include", dirs_exist_ok=True)
            (root / "lib").mkdir(exist_ok=True)
            # One file under all the names, so that they share their machine.
            first, *others = (root / "lib" / name for name in FILES[vendor])
            link = ["c++", "-shared", "-pthread", "-Wl,-Bsymbolic", *objects, "-o", first]
            subprocess.run(link, check=True)
            for other in others:
                other.symlink_to(first.name)
    return root / "lib"


def environment(*vendors):
    """The variables under which mpicoll finds these stand-ins."""
    return {"MPICOLL_LIBRARY_PATH": os.pathsep.join(str(folder(each)) for each in vendors)}


def paddle_environment():
    """The variables under which the real Paddle has the stand-in MLU as its device "mlu"."""
    if (spec := find_spec("paddle")) is None:
        pytest.skip("could not import 'paddle'")
    libraries = folder("mlu")
    (plug_ins := libraries.parent / "paddle").mkdir(exist_ok=True)
    if not (plug_in := plug_ins / "libpaddle_mlu.so").exists():
        paddle = Path(spec.origin).parent
        options = ["-std=c++17", "-shared", "-fPIC", "-w", "-DPADDLE_WITH_CUSTOM_DEVICE"]
        options += [f"-I{paddle / 'include'}", f"-I{paddle / 'include' / 'third_party'}"]
        inputs = [HERE / "paddle_mlu.cpp", libraries / FILES["mlu"][0]]
        inputs += [paddle / "libs" / "libphi_core.so", f"-Wl,-rpath,{paddle / 'libs'}"]
        subprocess.run(["c++", *options, *inputs, "-o", plug_in], check=True)
    return environment("mlu") | {"CUSTOM_DEVICE_ROOT": plug_ins}


class Controls:
    """What a test can see of, and do to, a vendor's machine in this process."""

    def __init__(self, vendor):
        self.library = ctypes.CDLL(str(folder(vendor) / FILES[vendor][0]))
        for name in ("calls", "backlog", "resources", "communicators"):
            getattr(self.library, f"standin_{name}").restype = ctypes.c_long
        self.library.standin_backing.restype = ctypes.c_void_p
        self.library.standin_resolve.restype = ctypes.c_void_p

    def backing(self, address):
        """Where the host may touch the bytes of a device address."""
        return self.library.standin_backing(ctypes.c_void_p(address))

    def calls(self, function):
        """How often the vendor's `function` has been called.

        There are also counts of "launches", "bytes sent" and "bytes to the host".
        """
        return self.library.standin_calls(function.encode())

    def sabotage(self, function, on=True):
        """Have the vendor's `function` report a failure."""
        self.library.standin_sabotage(function.encode(), on)

    def reserve(self, ordinal):
        """Abort the process if it opens a context on that device."""
        self.library.standin_reserve(ordinal)

    def jam(self, on=True):
        """Keep the library's launches from getting through on the host."""
        self.library.standin_jam(on)

    def stall(self, memory, on=True, stream=None):
        self._on_stream("stall", memory, stream, on)

    def hold(self, memory, stream):
        """Stall a stream. Returns a function with which any thread can let it go on."""
        self.stall(memory, stream=(stream := self._on_stream("resolve", memory, stream)))
        return partial(self.stall, memory, False, stream)

    def capture(self, memory, on=True):
        self._on_stream("capture", memory, None, on)

    def backlog(self, memory, stream=None):
        """How many steps the stream has yet to finish."""
        return self._on_stream("backlog", memory, stream)

    def resources(self):
        """The number of allocations, streams and events."""
        return self.library.standin_resources()

    def communicators(self):
        return self.library.standin_communicators()

    def _on_stream(self, name, memory, stream, *arguments):
        handle = ctypes.c_void_p(memory.stream if stream is None else stream)
        with memory.device:
            return getattr(self.library, f"standin_{name}")(handle, *arguments)


controls = cache(Controls)
