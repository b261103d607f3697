// libcnrt and libcncl. Two faults are built in, for mpicoll's trial at start-up to find: 64-bit
// reductions are refused, and 8-bit sums saturate.
#include <cstdint>

#include "machine.h"

using namespace machine;

namespace {

struct CliqueId {
  char data[128];
  uint64_t hash;
};

const int RUNTIME[] = {0, 1, 100006, 100005, 100004, 100100, 100050, 100051, 999991};
const int LIBRARY[] = {0, 0x06, 0x07, 0x04, 0x04, 0x12, 0x11, 0x51, 0x16};

const char* text(const int (&table)[9], int wanted) {
  for (int status = 0; status < 9; status++)
    if (table[status] == wanted) return describe((Status)status);
  return "unknown";
}

Direction direction(int kind) { return decode<Direction>(kind, {{0, TO_DEVICE}, {2, TO_HOST}, {1, ON_DEVICE}}); }

Status call(Kind kind, const void* s, void* r, size_t n, int dt, int op, int rank, void* c, void* q) {
  Type type = decode<Type>(dt, {{0x10, F16}, {0x11, BF16}, {0x12, F32}, {0x20, I8}, {0x21, I16},
                                {0x22, I32}, {0x23, I64}, {0x30, U8}, {0x31, U16}, {0x32, U32}, {0x33, U64}});
  Op ours = decode<Op>(op, {{0, SUM}, {1, PROD}, {2, MAX}, {3, MIN}});
  if (ours && (type == I64 || type == U64)) return UNSUPPORTED;
  if (ours == SUM && (type == I8 || type == U8)) ours = SATURATING_SUM;
  return submit({kind, s, r, n, type, ours, rank, c, q});
}

Status join(void** c, int comms, const int* devices, const int* ranks, int size, CliqueId* id) {
  int device;
  current_device(&device);
  if (comms != 1 || *devices != device) return BAD_VALUE;
  return connect(c, id, sizeof *id, *ranks, size, nullptr);
}

}  // namespace

// clang-format off
extern "C" {
#define code(status) RUNTIME[status]
const char* cnrtGetErrorStr(int error) { return text(RUNTIME, error); }
int cnrtGetDeviceCount(unsigned* count) { RUN(count_devices((int*)count)); }
int cnrtGetDevice(int* device) { RUN(current_device(device)); }
int cnrtSetDevice(int device) { RUN(select_device(device)); }
int cnrtDeviceGetPCIBusId(char* id, int length, int device) { RUN(bus_text(id, length, device)); }
int cnrtMalloc(void** p, size_t n) { RUN(allocate(p, n, false)); }
int cnrtFree(void* p) { RUN(release(p, false)); }
int cnrtHostMalloc(void** p, size_t n) { RUN(allocate(p, n, true)); }
int cnrtFreeHost(void* p) { RUN(release(p, true)); }
int cnrtMemcpyAsync_V2(void* r, void* s, size_t n, void* q, int kind) { RUN(copy(r, n, s, n, n, 1, direction(kind), q)); }
int cnrtQueueCreate(void** q) { RUN(new_stream(q)); }
int cnrtQueueIsCapturing(void* q, int* state) { RUN(is_capturing(q, state)); }
int cnrtNotifierCreate(void** e) { RUN(new_event(e)); }
int cnrtPlaceNotifier(void* e, void* q) { RUN(record(e, q)); }
int cnrtQueryNotifier(void* e) { RUN(query(e)); }
int cnrtQueueWaitNotifier(void* e, void* q, unsigned flags) { RUN(flags ? BAD_VALUE : stream_wait(q, e)); }
#undef code

#define code(status) LIBRARY[status]
const char* cnclGetErrorStr(int result) { return text(LIBRARY, result); }
int cnclGetLibVersion(int* major, int* minor, int* patch) { RUN((*major = 1, *minor = 25, *patch = 0, OK)); }
int cnclGetCliqueId(CliqueId* id) { RUN(new_id(id, sizeof *id)); }
int cnclInitComms(void** c, int comms, const int* devices, const int* ranks, int size, CliqueId* id) { RUN(join(c, comms, devices, ranks, size, id)); }
int cnclFreeComm(void* c) { RUN(disconnect(c, false)); }
int cnclAbortComm(void* c) { RUN(disconnect(c, true)); }
int cnclGetCommAsyncError(void* c) { RUN(health(c) ? BAD_VALUE : NOT_READY); }
int cnclAllReduce(const void* s, void* r, size_t n, int dt, int op, void* c, void* q) { RUN(call(ALLREDUCE, s, r, n, dt, op, 0, c, q)); }
int cnclReduce(const void* s, void* r, size_t n, int dt, int op, int root, void* c, void* q) { RUN(call(REDUCE, s, r, n, dt, op, root, c, q)); }
int cnclReduceScatter(const void* s, void* r, size_t n, int dt, int op, void* c, void* q) { RUN(call(REDUCE_SCATTER, s, r, n, dt, op, 0, c, q)); }
int cnclBroadcast(const void* s, void* r, size_t n, int dt, int root, void* c, void* q) { RUN(call(BROADCAST, s, r, n, dt, -1, root, c, q)); }
int cnclAllGather(const void* s, void* r, size_t n, int dt, void* c, void* q) { RUN(call(ALLGATHER, s, r, n, dt, -1, 0, c, q)); }
int cnclAlltoAll(const void* s, void* r, size_t n, int dt, void* c, void* q) { RUN(call(ALLTOALL, s, r, n, dt, -1, 0, c, q)); }
int cnclSend(void* s, size_t n, int dt, int peer, void* c, void* q) { RUN(call(SEND, s, nullptr, n, dt, -1, peer, c, q)); }
int cnclRecv(void* r, size_t n, int dt, int peer, void* c, void* q) { RUN(call(RECV, nullptr, r, n, dt, -1, peer, c, q)); }
int cnclGroupStart() { RUN(begin_group()); }
int cnclGroupEnd() { RUN(end_group()); }
}
