"""Compiling everything into one object file: `python -m` this, with a path to write it to."""

import gc
import pkgutil
import sys
from importlib import import_module
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite import ir

from ..target import ENTRY_PREFIX, processor
from . import language
from .vectors import define_kernels


def link(target: llvm.TargetMachine) -> llvm.ModuleRef:
    """The whole library, optimised for `target`."""
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f".{found.name}", __package__)
    own = ir.Module()
    own.triple, own.data_layout = target.triple, str(target.target_data)
    language.define_primitives(own)
    exported = set(define_kernels(own))
    module = llvm.parse_assembly(str(own))
    for name, function in language.entries.items():
        part = llvm.parse_assembly(function.inspect_llvm())
        part.triple, part.data_layout = own.triple, own.data_layout
        part.get_function(function.native_name).name = ENTRY_PREFIX + name
        exported.add(ENTRY_PREFIX + name)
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
    native = machine(*processor())
    Path(sys.argv[1]).write_bytes(native.emit_object(link(native)))
