// Gives BKCL's functions C linkage and its constants names. xpu.py compiles it on first use.
#include <bkcl.h>

#include <cstddef>

#define CONTEXT (BKCLContext_t) comm
#define DTYPE (BKCLDataType) dtype
#define OP (BKCLOp) op
#define STREAM (XPUStream) stream

extern "C" {

int shim_id_bytes = sizeof(BKCLUniqueId);

int shim_uint8 = BKCL_UINT8, shim_int32 = BKCL_INT32, shim_int64 = BKCL_INT64;
int shim_float16 = BKCL_FLOAT16, shim_bfloat16 = BKCL_BFLOAT16;
int shim_float32 = BKCL_FLOAT, shim_float64 = BKCL_FLOAT64;

int shim_sum = BKCL_ADD, shim_prod = BKCL_PRODUCT, shim_max = BKCL_MAX, shim_min = BKCL_MIN;

int shim_success = BKCL_SUCCESS, shim_invalid_argument = BKCL_INVALID_ARGUMENT;
int shim_runtime_error = BKCL_RUNTIME_ERROR, shim_system_error = BKCL_SYSTEM_ERROR;
int shim_internal_error = BKCL_INTERNAL_ERROR;

int shim_bkcl_get_unique_id(void* id) { return bkcl_get_unique_id((BKCLUniqueId*)id); }

int shim_bkcl_init_rank(void** comm, int rank, int size, void* id) {
  return bkcl_init_rank((BKCLContext_t*)comm, rank, size, (BKCLUniqueId*)id);
}

int shim_bkcl_destroy_context(void* comm) { return bkcl_destroy_context(CONTEXT); }

int shim_bkcl_comm_abort(void* comm) { return bkcl_comm_abort(CONTEXT); }

int shim_bkcl_all_reduce(void* comm, void* source, void* target, size_t count, int dtype, int op,
                         void* stream) {
  return bkcl_all_reduce(CONTEXT, source, target, count, DTYPE, OP, STREAM);
}

int shim_bkcl_reduce(void* comm, void* source, void* target, size_t count, int dtype, int op,
                     int root, void* stream) {
  return bkcl_reduce(CONTEXT, source, target, count, DTYPE, OP, root, STREAM);
}

int shim_bkcl_reduce_scatter(void* comm, void* source, void* target, size_t count, int dtype,
                             int op, void* stream) {
  return bkcl_reduce_scatter(CONTEXT, source, target, count, DTYPE, OP, STREAM);
}

int shim_bkcl_broadcast(void* comm, void* source, void* target, size_t count, int dtype, int root,
                        void* stream) {
  return bkcl_broadcast(CONTEXT, source, target, count, DTYPE, root, STREAM);
}

int shim_bkcl_all_gather(void* comm, void* source, size_t count, void* target, int dtype,
                         void* stream) {
  return bkcl_all_gather(CONTEXT, source, count, target, DTYPE, STREAM);
}

int shim_bkcl_all_to_all(void* comm, void* source, size_t count, void* target, int dtype,
                         void* stream) {
  return bkcl_all_to_all(CONTEXT, source, count, target, DTYPE, STREAM);
}

int shim_bkcl_send(void* comm, void* source, size_t count, int peer, int dtype, void* stream) {
  return bkcl_send(CONTEXT, source, count, peer, DTYPE, STREAM);
}

int shim_bkcl_recv(void* comm, void* target, size_t count, int peer, int dtype, void* stream) {
  return bkcl_recv(CONTEXT, target, count, peer, DTYPE, STREAM);
}

int shim_bkcl_group_start() { return bkcl_group_start(); }

int shim_bkcl_group_end() { return bkcl_group_end(); }
}
