"""Runs a program as `python` would, and installs `mpicoll.mpi` when it imports `mpi4py.MPI`.

This file is run by its path, and loads neither NumPy nor MPI. So whatever the program sets before
it imports them, such as `mpi4py.rc` or OMP_NUM_THREADS, still takes effect.
"""

import atexit
import builtins
import functools
import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import CodeType, ModuleType
from typing import Any, NoReturn


class AfterImport:
    """A finder that calls `action(module)` once module `name` has been executed."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._asking = name, action, False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._asking:
            return None
        self._asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del spec.loader.exec_module
                execute(module)
                self._action(module)

            spec.loader.exec_module = exec_module
        return spec


@functools.cache
def _profile() -> Any:
    module = importlib.import_module("mpicoll.commands.run.profile")
    return module.Profile(options["profile"], options["profile_json"])


def _install(MPI: ModuleType) -> None:
    mpi = importlib.import_module("mpicoll.mpi")
    if is_profiled:
        _profile().watch_mpi4py(MPI)
    mpi.install()


def _complete_rendezvous(module: Any) -> None:
    """Have the ranks settle on MASTER_ADDR and MASTER_PORT when PyTorch needs them."""
    rendezvous = module.rendezvous

    def with_master(url: str, *args: Any, **kwargs: Any) -> Any:
        if url.startswith("env://") and not (os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT")):
            world = importlib.import_module("mpicoll").init()
            importlib.import_module("mpicoll.runtime.torchrun").set_variables(world)
        return rendezvous(url, *args, **kwargs)

    module.rendezvous = with_master


def _load(is_module: bool) -> tuple[CodeType, dict[str, Any]]:
    """The code of `sys.argv[0]`, and the globals of a new `__main__` for it."""
    name, main = sys.argv[0], ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["mpicoll_run"], sys.modules["__main__"] = sys.modules["__main__"], main
    path = os.path.abspath(name)
    spec: Any
    if is_module:
        _put_on_path(os.getcwd())
        sys.argv[0] = "-m"
        try:
            spec = importlib.util.find_spec(name)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(name := f"{name}.__main__")
        except ModuleNotFoundError as error:
            _refuse(str(error), 1)
        if spec is None:
            _refuse(f"No module named {name}", 1)
        sys.argv[0] = spec.origin
    elif (folder := pkgutil.get_importer(path)) is not None:  # A directory or a zip file.
        sys.path.insert(0, path)
        if (spec := folder.find_spec("__main__")) is None:
            _refuse(f"can't find '__main__' module in {path!r}", 1)
    else:
        _put_on_path(os.path.dirname(os.path.realpath(path)))
        loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)(
            "__main__", path
        )
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        try:
            data = loader.get_data(path)
        except OSError as error:
            _refuse(f"can't open file {path!r}: {error.strerror}", 2)
        compiled = loader.get_code("__main__") if path.endswith(".pyc") else None
        return compiled or compile(data, path, "exec", dont_inherit=True), vars(main)
    vars(main).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    vars(main).update(__package__=spec.parent, __spec__=spec)
    return spec.loader.get_code(spec.name), vars(main)


def _put_on_path(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _refuse(text: str, status: int) -> NoReturn:
    print(f"mpicoll run: {text}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    _, _options, *sys.argv[:] = sys.argv
    options = json.loads(_options)
    if not sys.flags.safe_path:
        del sys.path[0]
    if importlib.util.find_spec("mpicoll") is None:  # Run from a clone that is not installed.
        sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    if is_profiled := options["profile"] or options["profile_json"]:
        AfterImport("mpicoll", lambda _: _profile())
        atexit.register(lambda: importlib.import_module("mpicoll") and _profile().report())
    AfterImport("mpi4py.MPI", _install)
    AfterImport("torch.distributed.rendezvous", _complete_rendezvous)
    try:
        exec(*_load(options["is_module"]))
    except Exception:
        importlib.import_module("mpicoll")  # Its exit handlers end the job.
        raise
