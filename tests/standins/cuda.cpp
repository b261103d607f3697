// libcudart, libcuda and libnccl. The signatures and constants come from NVIDIA's own headers.

// nccl.h includes these three without using them, and they need yet another wheel.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstdlib>
#include <vector>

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
  operator CUresult() const { return (CUresult)RUNTIME[status]; }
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

Status locate(unsigned count, CUpointer_attribute* attributes, void** values, CUdeviceptr address) {
  int device = device_of((void*)address);
  for (unsigned i = 0; i < count; i++) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int*)values[i] = device < 0 ? -2 : device;
    else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int*)values[i] = device < 0 ? 0 : CU_MEMORYTYPE_DEVICE;
    else return BAD_VALUE;
  }
  return OK;
}

// A CUdevice and a CUcontext are the ordinal plus these, so that neither passes for another.
constexpr int DEVICES = 100;
constexpr size_t CONTEXTS = 1ul << 40;
thread_local std::vector<int> pushed;

Status push(CUcontext context) {
  if ((size_t)context < CONTEXTS) return BAD_VALUE;
  current_device(&pushed.emplace_back());
  return select_device((size_t)context - CONTEXTS);
}

Status pop(CUcontext*) {
  if (pushed.empty()) return BAD_USE;
  select_device(pushed.back());
  return pushed.pop_back(), OK;
}

Status join(ncclComm_t* c, int size, ncclUniqueId& id, int rank, ncclConfig_t* config) {
  bool blocking = true;
  if (config) {
    if (config->magic != NCCL_API_MAGIC || config->size < offsetof(ncclConfig_t, blocking) + sizeof(int)) return BAD_VALUE;
    // The version decides which fields count.
    if (config->version >= NCCL_VERSION(2, 17, 0) && config->size < offsetof(ncclConfig_t, splitShare)) return BAD_VALUE;
    blocking = config->version < NCCL_VERSION(2, 14, 0) || config->blocking;
  }
  if (const char* text = getenv("NCCL_COMM_BLOCKING")) blocking = atoi(text);
  return connect((void**)c, &id, sizeof id, rank, size, getenv("NCCL_HOSTID"), blocking);
}

}  // namespace

// clang-format off
const char* cudaGetErrorString(cudaError_t error) { return text(RUNTIME, error); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { RUN(count_devices(count)); }
cudaError_t cudaGetDevice(int* device) { RUN(current_device(device)); }
cudaError_t cudaSetDevice(int device) { RUN(open_context(device) ?: select_device(device)); }
cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) { RUN(bus_text(id, length, device)); }
cudaError_t cudaMalloc(void** p, size_t n) { RUN(allocate(p, n, false)); }
cudaError_t cudaFree(void* p) { RUN(release(p, false)); }
cudaError_t cudaHostAlloc(void** p, size_t n, unsigned flags) { RUN(flags == cudaHostAllocPortable ? allocate(p, n, true) : BAD_VALUE); }
cudaError_t cudaFreeHost(void* p) { RUN(release(p, true)); }
cudaError_t cudaMemcpyAsync(void* r, const void* s, size_t n, cudaMemcpyKind kind, cudaStream_t q) { RUN(copy(r, n, s, n, n, 1, direction(kind), q)); }
cudaError_t cudaMemcpy2DAsync(void* r, size_t r_step, const void* s, size_t s_step, size_t width, size_t rows, cudaMemcpyKind kind, cudaStream_t q) { RUN(copy(r, r_step, s, s_step, width, rows, direction(kind), q)); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* q, unsigned flags) { RUN(flags == cudaStreamNonBlocking ? new_stream((void**)q) : BAD_VALUE); }
cudaError_t cudaStreamIsCapturing(cudaStream_t q, cudaStreamCaptureStatus* state) { RUN(is_capturing(q, (int*)state)); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { RUN(*mode == cudaStreamCaptureModeRelaxed ? use_context() : BAD_VALUE); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) { RUN(flags == cudaEventDisableTiming ? new_event((void**)e) : BAD_VALUE); }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t q) { RUN(record(e, q)); }
cudaError_t cudaEventQuery(cudaEvent_t e) { RUN(query(e)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t q, cudaEvent_t e, unsigned flags) { RUN(flags ? BAD_VALUE : stream_wait(q, e)); }

CUresult cuGetErrorString(CUresult error, const char** words) { return *words = text(RUNTIME, (cudaError_t)error), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { RUN((*device = DEVICES + ordinal, OK)); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { RUN((*context = (CUcontext)(CONTEXTS + device - DEVICES), open_context(device - DEVICES))); }
CUresult cuCtxPushCurrent(CUcontext context) { RUN(push(context)); }
CUresult cuCtxPopCurrent(CUcontext* context) { RUN(pop(context)); }
CUresult cuPointerGetAttributes(unsigned n, CUpointer_attribute* attributes, void** values, CUdeviceptr p) { RUN(locate(n, attributes, values, p)); }

const char* ncclGetErrorString(ncclResult_t result) { return text(LIBRARY, result); }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGetVersion(int* version) { RUN((*version = NCCL_VERSION_CODE, OK)); }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { RUN(new_id(id, sizeof *id)); }
ncclResult_t ncclCommInitRank(ncclComm_t* c, int size, ncclUniqueId id, int rank) { RUN(join(c, size, id, rank, nullptr)); }
ncclResult_t ncclCommInitRankConfig(ncclComm_t* c, int size, ncclUniqueId id, int rank, ncclConfig_t* config) { RUN(join(c, size, id, rank, config)); }
ncclResult_t ncclCommDestroy(ncclComm_t c) { RUN(disconnect(c, false)); }
ncclResult_t ncclCommAbort(ncclComm_t c) { RUN(disconnect(c, true)); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t c, ncclResult_t* state) { return *state = code(sabotaged(__func__) ? LOST : health(c)), ncclSuccess; }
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
