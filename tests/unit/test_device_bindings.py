"""The rocm backend's table against the bindings that AMD publishes, and who is on an AMD GPU."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from mpicoll.kernels.device import known_libraries, nccl, rocm
from mpicoll.kernels.device.binding import parse
from mpicoll.kernels.device.rocm import Rccl

THEIR_PARAMETERS = {
    "source": r"(const )?void \* (src|ptr|sendbuff)",
    "target": r"void \* (dst|recvbuff)",
    "source_step": "size_t spitch",
    "target_step": "size_t dpitch",
    "nbytes": "size_t (size|sizeBytes|width)",
    "count": "size_t (count|recvcount|sendcount|height)",
    "direction": "hipMemcpyKind kind",
    "stream": "hipStream_t stream",
    "event": "hipEvent_t event",
    "ordinal": "int device(Id)?",
    "length": "int len",
    "buffer": r"\w+ \* \w+",
    "comm": "ncclComm_t comm",
    "dtype": "ncclDataType_t datatype",
    "op": "ncclRedOp_t op",
    "size": "int nranks",
    "id": "ncclUniqueId commId",
    "config": r"ncclConfig\w+ \* config",
    **{name: f"int {name}" for name in ("rank", "root", "peer")},
    "*int": r"(int|ncclResult_t|hipStreamCaptureStatus) \* \w+",
    "*handle": r"(void \*|\w+_t )\* \w+",
}


@pytest.fixture(scope="module")
def amd():
    hip, rccl = (pytest.importorskip(f"rocm.bindings.{name}") for name in ("hip", "rccl"))
    texts = (Path(hip.__file__).with_name(f"cy{name}.pxd").read_text() for name in ("hip", "rccl"))
    return SimpleNamespace(hip=hip, rccl=rccl, declarations="".join(texts))


def test_every_function_has_amds_parameters_in_amds_order(amd):
    for declaration in (Rccl.runtime_calls | Rccl.library_calls).values():
        symbol, *ours = parse(declaration)
        theirs = re.search(rf"^cdef \w+_t {symbol}\((.*?)\)", amd.declarations, re.M)[1]
        patterns = (THEIR_PARAMETERS[n] if "=" not in n else "unsigned int flags" for n in ours)
        assert re.fullmatch(",".join(patterns), theirs), (declaration, theirs)


def test_every_number_is_amds(amd):
    hip, rccl = amd.hip, amd.rccl
    for dtype, code in Rccl.dtypes.items():
        assert code == rccl.ncclDataType_t[f"nccl{dtype.name.capitalize()}"]
    for name, code in Rccl.reductions.items():
        assert code == rccl.ncclRedOp_t[f"nccl{name.capitalize()}"]
    constants = dict(re.findall(r"(\w+)=(\d+)", " ".join(Rccl.runtime_calls.values())))
    for ours, theirs in [
        (Rccl.id_bytes, rccl.NCCL_UNIQUE_ID_BYTES),
        (Rccl.busy["allreduce"], rccl.ncclResult_t.ncclInProgress),
        (Rccl.busy["query_event"], hip.hipError_t.hipErrorNotReady),
        (Rccl.to_device, hip.hipMemcpyKind.hipMemcpyHostToDevice),
        (Rccl.to_host, hip.hipMemcpyKind.hipMemcpyDeviceToHost),
        (Rccl.on_device, hip.hipMemcpyKind.hipMemcpyDeviceToDevice),
        (rocm._DEVICE_MEMORY, hip.hipMemoryType.hipMemoryTypeDevice),
        (rocm._MANAGED_MEMORY, hip.hipMemoryType.hipMemoryTypeManaged),
        (nccl._RELAXED_CAPTURE, hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed),
        (int(constants["portable"]), hip.hipHostMallocPortable),
        (int(constants["non_blocking"]), hip.hipStreamNonBlocking),
        (int(constants["no_timing"]), hip.hipEventDisableTiming),
    ]:
        assert ours == theirs


def test_the_structures_begin_as_amds_do(amd):
    text = " ".join(amd.declarations.split())
    assert "struct hipPointerAttribute_t: hipMemoryType type int device " in text
    config = (
        r"struct ncclConfig_v\d+: size_t size unsigned int magic unsigned int version int block"
    )
    assert re.search(config, text)


@pytest.mark.parametrize(("is_rocm", "kind"), [(False, "cuda"), (True, "rocm")])
def test_paddles_gpu_is_the_one_that_it_was_built_for(monkeypatch, is_rocm, kind):
    # Paddle's wheel for the CPU has no place on a GPU, even with a plug-in.
    class Paddle:
        name, theirs = "paddle", ()
        module = SimpleNamespace(is_compiled_with_rocm=lambda: is_rocm)

    place = SimpleNamespace(
        is_custom_place=bool, is_gpu_place=lambda: True, gpu_device_id=lambda: 3
    )
    monkeypatch.setattr(known_libraries, "framework_of", lambda value: Paddle)
    library = known_libraries.library_of(SimpleNamespace(place=place))
    assert (library.kind, library.ordinal) == (kind, 3)
