// libcudart and libnccl. The signatures and constants come from NVIDIA's own headers.

// nccl.h includes these three without using them, and they need yet another wheel.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstdlib>

#include "machine.h"

using namespace machine;

namespace {

const cudaError_t RUNTIME[] = {
    cudaSuccess, cudaErrorNotReady, cudaErrorInvalidValue, cudaErrorInvalidDevice, cudaErrorNoDevice,
    cudaErrorMemoryAllocation, cudaErrorNotSupported, cudaErrorNotPermitted, cudaErrorUnknown};
const ncclResult_t LIBRARY[] = {
    ncclSuccess, ncclInProgress, ncclInvalidArgument, ncclUnhandledCudaError, ncclUnhandledCudaError,
    ncclSystemError, ncclInternalError, ncclInvalidUsage, ncclRemoteError};

struct code {
  Status status;
  code(Status status) : status(status) {}
  operator cudaError_t() const { return RUNTIME[status]; }
  operator ncclResult_t() const { return LIBRARY[status]; }
};

template <typename T>
const char* text(const T (&table)[9], T wanted) {
  for (int status = 0; status < 9; status++)
    if (table[status] == wanted) return describe((Status)status);
  return "unknown";
}

Direction direction(cudaMemcpyKind kind) {
  return decode<Direction>(kind, {{cudaMemcpyHostToDevice, TO_DEVICE}, {cudaMemcpyDeviceToHost, TO_HOST},
                                  {cudaMemcpyDeviceToDevice, ON_DEVICE}});
}

Status call(Kind kind, const void* s, void* r, size_t n, ncclDataType_t dt, int op, int rank,
            ncclComm_t c, cudaStream_t q) {
  Type type = decode<Type>(dt, {{ncclInt8, I8}, {ncclUint8, U8}, {ncclInt32, I32}, {ncclUint32, U32},
                                {ncclInt64, I64}, {ncclUint64, U64}, {ncclFloat16, F16},
                                {ncclFloat32, F32}, {ncclFloat64, F64}, {ncclBfloat16, BF16}});
  Op ours = decode<Op>(op, {{ncclSum, SUM}, {ncclProd, PROD}, {ncclMax, MAX}, {ncclMin, MIN}, {ncclAvg, AVG}});
  return submit({kind, s, r, n, type, ours, rank, c, q});
}

Status locate(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  attributes->device = device_of(address);
  attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
  return OK;
}

}  // namespace

// clang-format off
const char* cudaGetErrorString(cudaError_t error) { return text(RUNTIME, error); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { RUN(count_devices(count)); }
cudaError_t cudaGetDevice(int* device) { RUN(current_device(device)); }
cudaError_t cudaSetDevice(int device) { RUN(select_device(device)); }
cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) { RUN(bus_text(id, length, device)); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* p) { RUN(locate(a, p)); }
cudaError_t cudaMalloc(void** p, size_t n) { RUN(allocate(p, n, false)); }
cudaError_t cudaFree(void* p) { RUN(release(p, false)); }
cudaError_t cudaHostAlloc(void** p, size_t n, unsigned flags) { RUN(flags == cudaHostAllocPortable ? allocate(p, n, true) : BAD_VALUE); }
cudaError_t cudaFreeHost(void* p) { RUN(release(p, true)); }
cudaError_t cudaMemcpyAsync(void* r, const void* s, size_t n, cudaMemcpyKind kind, cudaStream_t q) { RUN(copy(r, n, s, n, n, 1, direction(kind), q)); }
cudaError_t cudaMemcpy2DAsync(void* r, size_t r_step, const void* s, size_t s_step, size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t q) { RUN(copy(r, r_step, s, s_step, width, rows, direction(kind), q)); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* q, unsigned flags) { RUN(flags == cudaStreamNonBlocking ? new_stream((void**)q) : BAD_VALUE); }
cudaError_t cudaStreamIsCapturing(cudaStream_t q, cudaStreamCaptureStatus* state) { RUN(is_capturing(q, (int*)state)); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { RUN(*mode == cudaStreamCaptureModeRelaxed ? OK : BAD_VALUE); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) { RUN(flags == cudaEventDisableTiming ? new_event((void**)e) : BAD_VALUE); }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t q) { RUN(record(e, q)); }
cudaError_t cudaEventQuery(cudaEvent_t e) { RUN(query(e)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t q, cudaEvent_t e, unsigned flags) { RUN(flags ? BAD_VALUE : stream_wait(q, e)); }

const char* ncclGetErrorString(ncclResult_t result) { return text(LIBRARY, result); }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetVersion(int* version) { RUN((*version = NCCL_VERSION_CODE, OK)); }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { RUN(new_id(id, sizeof *id)); }
ncclResult_t ncclCommInitRank(ncclComm_t* c, int size, ncclUniqueId id, int rank) { RUN(connect((void**)c, &id, sizeof id, rank, size, getenv("NCCL_HOSTID"))); }
ncclResult_t ncclCommDestroy(ncclComm_t c) { RUN(disconnect(c, false)); }
ncclResult_t ncclCommAbort(ncclComm_t c) { RUN(disconnect(c, true)); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t c, ncclResult_t* state) { return *state = code(sabotaged(__func__) ? LOST : OK), code(health(c)); }
ncclResult_t ncclAllReduce(const void* s, void* r, size_t n, ncclDataType_t dt, ncclRedOp_t op, ncclComm_t c, cudaStream_t q) { RUN(call(ALLREDUCE, s, r, n, dt, op, 0, c, q)); }
ncclResult_t ncclReduce(const void* s, void* r, size_t n, ncclDataType_t dt, ncclRedOp_t op, int root, ncclComm_t c, cudaStream_t q) { RUN(call(REDUCE, s, r, n, dt, op, root, c, q)); }
ncclResult_t ncclReduceScatter(const void* s, void* r, size_t n, ncclDataType_t dt, ncclRedOp_t op, ncclComm_t c, cudaStream_t q) { RUN(call(REDUCE_SCATTER, s, r, n, dt, op, 0, c, q)); }
ncclResult_t ncclBroadcast(const void* s, void* r, size_t n, ncclDataType_t dt, int root, ncclComm_t c, cudaStream_t q) { RUN(call(BROADCAST, s, r, n, dt, -1, root, c, q)); }
ncclResult_t ncclAllGather(const void* s, void* r, size_t n, ncclDataType_t dt, ncclComm_t c, cudaStream_t q) { RUN(call(ALLGATHER, s, r, n, dt, -1, 0, c, q)); }
ncclResult_t ncclAlltoAll(const void* s, void* r, size_t n, ncclDataType_t dt, ncclComm_t c, cudaStream_t q) { RUN(call(ALLTOALL, s, r, n, dt, -1, 0, c, q)); }
ncclResult_t ncclGather(const void* s, void* r, size_t n, ncclDataType_t dt, int root, ncclComm_t c, cudaStream_t q) { RUN(call(GATHER, s, r, n, dt, -1, root, c, q)); }
ncclResult_t ncclScatter(const void* s, void* r, size_t n, ncclDataType_t dt, int root, ncclComm_t c, cudaStream_t q) { RUN(call(SCATTER, s, r, n, dt, -1, root, c, q)); }
ncclResult_t ncclSend(const void* s, size_t n, ncclDataType_t dt, int peer, ncclComm_t c, cudaStream_t q) { RUN(call(SEND, s, nullptr, n, dt, -1, peer, c, q)); }
ncclResult_t ncclRecv(void* r, size_t n, ncclDataType_t dt, int peer, ncclComm_t c, cudaStream_t q) { RUN(call(RECV, nullptr, r, n, dt, -1, peer, c, q)); }
ncclResult_t ncclGroupStart() { RUN(begin_group()); }
ncclResult_t ncclGroupEnd() { RUN(end_group()); }
