"""Compiling everything into one object file: `python -m` this, with a path to write it to."""

import gc
import os
import pkgutil
import sys
from functools import cache
from importlib import import_module
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite import ir

from ..target import processor
from . import language
from .vectors import define_kernels

_MOST_PROCESSES = 8


@cache
def _translate_all() -> dict[str, tuple[str, str]]:
    """Numba's part of the work, shared between processes. A pool would need room in /dev/shm."""
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f".{found.name}", __package__)
    symbols, count = [*language.functions], min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    # The first takes longest, as Numba then loads its tables.
    parts, pipes = {symbols[0]: language.translate(symbols[0])}, []

    def work(share: list[str], pipe: Connection) -> None:
        pipe.send({symbol: language.translate(symbol) for symbol in share})

    for index in range(count):
        ours, theirs = Pipe(duplex=False)
        arguments = symbols[1 + index :: count], theirs
        get_context("fork").Process(target=work, args=arguments, daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        try:
            parts |= pipe.recv()
        except EOFError:
            break  # What went wrong comes again here, with its cause.
    return {symbol: parts.get(symbol) or language.translate(symbol) for symbol in symbols}


def link(target: llvm.TargetMachine) -> llvm.ModuleRef:
    """The whole library, optimised for `target`."""
    parts, own = _translate_all(), ir.Module()
    own.triple, own.data_layout = target.triple, str(target.target_data)
    language.define_primitives(own)
    exported = {*define_kernels(own), *language.entries}
    module = llvm.parse_assembly(str(own))
    for symbol, (assembly, name) in parts.items():
        part = llvm.parse_assembly(assembly)
        part.triple, part.data_layout = own.triple, own.data_layout
        part.get_function(name).name = symbol
        module.link_in(part)
    # With all callers in sight, the optimiser sees that nothing raises and drops Numba's handlers.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = False
    passes = llvm.create_pass_builder(target, options)
    manager = passes.getModulePassManager()
    # Along deep chains of calls, it takes a second look to see that.
    manager.add_ipsccp_pass()
    manager.add_simplify_cfg_pass()
    manager.add_strip_dead_prototype_pass()
    manager.run(module, passes)
    needed = [function.name for function in module.functions if function.is_declaration]
    if runtime := [name for name in needed if name.startswith(("numba_", "NRT_"))]:
        raise RuntimeError(f"code that can raise or allocate needs Numba's {', '.join(runtime)}")
    return module


def machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


if __name__ == "__main__":
    gc.disable()  # Numba makes many objects, and this process is brief.
    # A launcher may have bound the rank to one core, and the others are waiting for this.
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    native = machine(*processor())
    Path(sys.argv[1]).write_bytes(native.emit_object(link(native)))
