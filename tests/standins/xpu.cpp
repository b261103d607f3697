// libxpurt and libbkcl. It refuses whatever BKCL is not known to allow, and products of float64.
#include <bkcl.h>

#include <cstdint>

#include "machine.h"

using namespace machine;

namespace {

const int RUNTIME[] = {0, 715, -707, 701, -703, 705, 712, 712, 999};

BKCLResult_t translated(Status status) {
  if (status == OK) return BKCL_SUCCESS;
  if (status == BAD_VALUE || status == UNSUPPORTED) return BKCL_INVALID_ARGUMENT;
  return status == LOST ? BKCL_INTERNAL_ERROR : BKCL_RUNTIME_ERROR;
}

Direction direction(int kind) { return decode<Direction>(kind, {{1, TO_DEVICE}, {0, TO_HOST}, {2, ON_DEVICE}}); }

Status call(Kind kind, const void* s, void* r, size_t n, int dt, int op, int rank, void* c, void* q) {
  Type type = decode<Type>(dt, {{BKCL_UINT8, U8}, {BKCL_INT32, I32}, {BKCL_INT64, I64}, {BKCL_FLOAT16, F16},
                                {BKCL_BFLOAT16, BF16}, {BKCL_FLOAT, F32}, {BKCL_FLOAT64, F64}});
  Op ours = decode<Op>(op, {{BKCL_ADD, SUM}, {BKCL_PRODUCT, PROD}, {BKCL_MAX, MAX}, {BKCL_MIN, MIN}});
  if (ours == PROD && type == F64) return UNSUPPORTED;
  if (kind < SEND && (!s || !r)) return BAD_VALUE;
  return submit({kind, s, r, n, type, ours, rank, c, q, kind == ALLREDUCE || kind == BROADCAST});
}

Status pci_address(uint64_t* address, int attribute, int device) {
  int bus;
  Status status = attribute ? BAD_VALUE : bus_of(device, &bus);
  return *address = status ? 0 : bus << 8, status;
}

}  // namespace

// clang-format off
extern "C" {
#define code(status) RUNTIME[status]
int xpu_device_count(int* count) { RUN(count_devices(count)); }
int xpu_current_device(int* device) { RUN(current_device(device)); }
int xpu_set_device(int device) { RUN(select_device(device)); }
int xpu_device_get_attr(uint64_t* value, int attribute, int device) { RUN(pci_address(value, attribute, device)); }
int xpu_malloc(void** p, uint64_t n, int kind) { RUN(kind ? BAD_VALUE : allocate(p, n, false)); }
int xpu_free(void* p) { RUN(release(p, false)); }
int xpu_host_alloc(void** p, uint64_t n, unsigned flags) { RUN(flags ? BAD_VALUE : allocate(p, n, true)); }
int xpu_host_free(void* p) { RUN(release(p, true)); }
int xpu_memcpy_async(void* r, const void* s, uint64_t n, int kind, XPUStream q) { RUN(copy(r, n, s, n, n, 1, direction(kind), q)); }
int xpu_stream_create(XPUStream* q) { RUN(new_stream(q)); }
int xpu_event_create(void** e) { RUN(new_event(e)); }
int xpu_event_record(void* e, XPUStream q) { RUN(record(e, q)); }
int xpu_event_wait(void* e) { RUN(block_on(e)); }
int xpu_stream_wait_event(XPUStream q, void* e) { RUN(stream_wait(q, e)); }
#undef code
}

#define code translated
BKCLResult_t bkcl_get_unique_id(BKCLUniqueId* id) { RUN(new_id(id, sizeof *id)); }
BKCLResult_t bkcl_init_rank(BKCLContext_t* c, int rank, int size, const BKCLUniqueId* id) { RUN(connect((void**)c, id, sizeof *id, rank, size, nullptr)); }
BKCLResult_t bkcl_destroy_context(BKCLContext_t c) { RUN(disconnect(c, false)); }
BKCLResult_t bkcl_comm_abort(BKCLContext_t c) { RUN(disconnect(c, true)); }
BKCLResult_t bkcl_all_reduce(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, BKCLOp op, XPUStream q) { RUN(call(ALLREDUCE, s, r, n, dt, op, 0, c, q)); }
BKCLResult_t bkcl_reduce(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, BKCLOp op, int root, XPUStream q) { RUN(call(REDUCE, s, r, n, dt, op, root, c, q)); }
BKCLResult_t bkcl_reduce_scatter(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, BKCLOp op, XPUStream q) { RUN(call(REDUCE_SCATTER, s, r, n, dt, op, 0, c, q)); }
BKCLResult_t bkcl_broadcast(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, int root, XPUStream q) { RUN(call(BROADCAST, s, r, n, dt, -1, root, c, q)); }
BKCLResult_t bkcl_all_gather(BKCLContext_t c, const void* s, size_t n, void* r, BKCLDataType dt, XPUStream q) { RUN(call(ALLGATHER, s, r, n, dt, -1, 0, c, q)); }
BKCLResult_t bkcl_all_to_all(BKCLContext_t c, const void* s, size_t n, void* r, BKCLDataType dt, XPUStream q) { RUN(call(ALLTOALL, s, r, n, dt, -1, 0, c, q)); }
BKCLResult_t bkcl_send(BKCLContext_t c, const void* s, size_t n, int peer, BKCLDataType dt, XPUStream q) { RUN(call(SEND, s, nullptr, n, dt, -1, peer, c, q)); }
BKCLResult_t bkcl_recv(BKCLContext_t c, void* r, size_t n, int peer, BKCLDataType dt, XPUStream q) { RUN(call(RECV, nullptr, r, n, dt, -1, peer, c, q)); }
BKCLResult_t bkcl_group_start() { RUN(begin_group()); }
BKCLResult_t bkcl_group_end() { RUN(end_group()); }
