"""What the process that builds the compiled code and the one that loads it must agree on."""

import llvmlite.binding as llvm

ENTRY_PREFIX = "mpicoll_entry_"


def processor() -> tuple[str, str, str]:
    """LLVM's triple, name and features for this machine."""
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features
