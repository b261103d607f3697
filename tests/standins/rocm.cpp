// libamdhip64 and librccl, as of ROCm 6.3. One fault is built in, for mpicoll's trial at start-up
// to find: sums of int8 saturate.
#include <cstdlib>

#include "machine.h"

using namespace machine;

namespace {

struct UniqueId {
  char internal[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

struct PointerAttributes {
  int type, device;
  void *on_device, *on_host;
  int managed;
  unsigned flags;
};

const int RUNTIME[] = {0, 600, 1, 101, 100, 2, 801, 907, 999};
const int LIBRARY[] = {0, 7, 4, 1, 1, 2, 3, 5, 6};

const char* text(const int (&table)[9], int wanted) {
  for (int status = 0; status < 9; status++)
    if (table[status] == wanted) return describe((Status)status);
  return "unknown";
}

Direction direction(int kind) { return decode<Direction>(kind, {{1, TO_DEVICE}, {2, TO_HOST}, {3, ON_DEVICE}}); }

Status call(Kind kind, const void* s, void* r, size_t n, int dt, int op, int rank, void* c, void* q) {
  Type type = decode<Type>(dt, {{0, I8}, {1, U8}, {2, I32}, {3, U32}, {4, I64}, {5, U64},
                                {6, F16}, {7, F32}, {8, F64}, {9, BF16}});
  Op ours = decode<Op>(op, {{0, SUM}, {1, PROD}, {2, MAX}, {3, MIN}, {4, AVG}});
  if (ours == SUM && type == I8) ours = SATURATING_SUM;
  return submit({kind, s, r, n, type, ours, rank, c, q});
}

Status locate(PointerAttributes* attributes, const void* address) {
  int device = device_of(address);
  *attributes = {device < 0 ? 0 : 2, device < 0 ? -2 : device};
  return OK;
}

Status version(int* number) {
  const char* chosen = getenv("STANDIN_HIP_VERSION");
  return *number = chosen ? atoi(chosen) : 60342134, OK;
}

Status join(void** c, int size, UniqueId& id, int rank, Config* config) {
  if (config->magic != 0xcafebeef || config->size < 20) return BAD_VALUE;
  const char* forced = getenv("NCCL_COMM_BLOCKING");
  bool blocking = forced ? atoi(forced) : config->version < 21400 || config->blocking;
  return connect(c, &id, sizeof id, rank, size, nullptr, blocking);
}

// HIP refuses an event while its stream captures, whenever it was recorded and whoever asks.
Status usable(void* event) { return is_in_capturing_stream(event) ? BAD_USE : OK; }

}  // namespace

// clang-format off
extern "C" {
#define code(status) RUNTIME[status]
const char* hipGetErrorString(int error) { return text(RUNTIME, error); }
int hipGetLastError() { return 0; }
int hipRuntimeGetVersion(int* number) { RUN(version(number)); }
int hipGetDeviceCount(int* count) { RUN(count_devices(count)); }
int hipGetDevice(int* device) { RUN(current_device(device)); }
int hipSetDevice(int device) { RUN(select_device(device)); }
int hipDeviceGetPCIBusId(char* id, int length, int device) { RUN(bus_text(id, length, device)); }
int hipPointerGetAttributes(PointerAttributes* a, const void* p) { RUN(locate(a, p)); }
int hipMalloc(void** p, size_t n) { RUN(allocate(p, n, false)); }
int hipFree(void* p) { RUN(release(p, false)); }
int hipHostMalloc(void** p, size_t n, unsigned flags) { RUN(flags == 1 ? allocate(p, n, true) : BAD_VALUE); }
int hipHostFree(void* p) { RUN(release(p, true)); }
int hipMemcpyAsync(void* r, const void* s, size_t n, int kind, void* q) { RUN(copy(r, n, s, n, n, 1, direction(kind), q)); }
int hipMemcpy2DAsync(void* r, size_t r_step, const void* s, size_t s_step, size_t width, size_t rows, int kind, void* q) { RUN(copy(r, r_step, s, s_step, width, rows, direction(kind), q)); }
int hipStreamCreateWithFlags(void** q, unsigned flags) { RUN(flags == 1 ? new_stream(q) : BAD_VALUE); }
int hipStreamIsCapturing(void* q, int* state) { RUN(is_capturing(q, state)); }
int hipThreadExchangeStreamCaptureMode(int* mode) { RUN(*mode == 2 ? use_context() : BAD_VALUE); }
int hipEventCreateWithFlags(void** e, unsigned flags) { RUN(flags == 2 ? new_event(e) : BAD_VALUE); }
int hipEventRecord(void* e, void* q) { RUN(record(e, q)); }
int hipEventQuery(void* e) { RUN(usable(e) ?: query(e)); }
int hipStreamWaitEvent(void* q, void* e, unsigned flags) { RUN(flags ? BAD_VALUE : usable(e) ?: stream_wait(q, e)); }
#undef code

#define code(status) LIBRARY[status]
const char* ncclGetErrorString(int result) { return text(LIBRARY, result); }
const char* ncclGetLastError(void*) { return ""; }
int ncclGetVersion(int* number) { RUN((*number = 22105, OK)); }
int ncclGetUniqueId(UniqueId* id) { RUN(new_id(id, sizeof *id)); }
int ncclCommInitRankConfig(void** c, int size, UniqueId id, int rank, Config* config) { RUN(join(c, size, id, rank, config)); }
int ncclCommDestroy(void* c) { RUN(disconnect(c, false)); }
int ncclCommAbort(void* c) { RUN(disconnect(c, true)); }
int ncclCommGetAsyncError(void* c, int* state) { return *state = code(sabotaged(__func__) ? LOST : health(c)), 0; }
int ncclAllReduce(const void* s, void* r, size_t n, int dt, int op, void* c, void* q) { RUN(call(ALLREDUCE, s, r, n, dt, op, 0, c, q)); }
int ncclReduce(const void* s, void* r, size_t n, int dt, int op, int root, void* c, void* q) { RUN(call(REDUCE, s, r, n, dt, op, root, c, q)); }
int ncclReduceScatter(const void* s, void* r, size_t n, int dt, int op, void* c, void* q) { RUN(call(REDUCE_SCATTER, s, r, n, dt, op, 0, c, q)); }
int ncclBroadcast(const void* s, void* r, size_t n, int dt, int root, void* c, void* q) { RUN(call(BROADCAST, s, r, n, dt, -1, root, c, q)); }
int ncclAllGather(const void* s, void* r, size_t n, int dt, void* c, void* q) { RUN(call(ALLGATHER, s, r, n, dt, -1, 0, c, q)); }
int ncclAllToAll(const void* s, void* r, size_t n, int dt, void* c, void* q) { RUN(call(ALLTOALL, s, r, n, dt, -1, 0, c, q)); }
int ncclGather(const void* s, void* r, size_t n, int dt, int root, void* c, void* q) { RUN(call(GATHER, s, r, n, dt, -1, root, c, q)); }
int ncclScatter(const void* s, void* r, size_t n, int dt, int root, void* c, void* q) { RUN(call(SCATTER, s, r, n, dt, -1, root, c, q)); }
int ncclSend(const void* s, size_t n, int dt, int peer, void* c, void* q) { RUN(call(SEND, s, nullptr, n, dt, -1, peer, c, q)); }
int ncclRecv(void* r, size_t n, int dt, int peer, void* c, void* q) { RUN(call(RECV, nullptr, r, n, dt, -1, peer, c, q)); }
int ncclGroupStart() { RUN(begin_group()); }
int ncclGroupEnd() { RUN(end_group()); }
}
