"""The steps of .ci/aarch64, for an emulated processor on which compiling would take too long.

describe                    under emulation: print the processor, and where its kernels belong
build                       natively: read that, and compile the kernels into the cache
check BACKEND [OPTION...]   under emulation: `mpicoll check --require BACKEND`, on no other backend
"""

import gc
import json
import os
import sys
from pathlib import Path

from mpicoll.kernels import registry
from mpicoll.kernels.native import library, target


def describe() -> None:
    path = library._cache_folder() / f"shm-{library._fingerprint()}.o"
    json.dump({"path": str(path), "processor": target.processor()}, sys.stdout)


def build() -> None:
    wanted = json.load(sys.stdin)
    print("Compiling the kernels for", *wanted["processor"])
    os.environ["NUMBA_OPT"] = "0"  # As in `library._build`. Numba reads it on import.
    gc.disable()
    from mpicoll.kernels.native.compiled.build import link, machine

    processor = machine(*wanted["processor"])
    code = processor.emit_object(link(processor))
    Path(wanted["path"]).write_bytes(code + library._digest(code))


def check(backend: str, *options: str) -> None:
    from mpicoll.cli import main

    registry.names = lambda: [backend]  # Each further one would add as much time again.
    # The size is that of the timings, which mean nothing here. Values have sizes of their own.
    main(["check", "--require", backend, "--size", "4K", *options], prog_name="mpicoll")


if __name__ == "__main__":
    {"describe": describe, "build": build, "check": check}[sys.argv[1]](*sys.argv[2:])
