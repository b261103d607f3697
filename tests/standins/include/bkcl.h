// A stand-in for BKCL's header: C++ linkage, and values that nobody could guess.
#pragma once

#include <cstddef>

#include "xpu/runtime.h"

enum BKCLResult_t {
  BKCL_INTERNAL_ERROR = 0,
  BKCL_SYSTEM_ERROR = 3,
  BKCL_SUCCESS = 17,
  BKCL_RUNTIME_ERROR = 40,
  BKCL_INVALID_ARGUMENT = 41,
};

enum BKCLDataType {
  BKCL_INT64 = 11,
  BKCL_BFLOAT16 = 23,
  BKCL_UINT8 = 24,
  BKCL_FLOAT64 = 37,
  BKCL_FLOAT = 52,
  BKCL_INT32 = 66,
  BKCL_FLOAT16 = 90,
};

enum BKCLOp { BKCL_MIN = 5, BKCL_ADD = 8, BKCL_MAX = 13, BKCL_PRODUCT = 21, BKCL_NUM_OPS };

#define BKCL_UNIQUE_ID_BYTES 1031

struct BKCLUniqueId {
  char id[BKCL_UNIQUE_ID_BYTES];
};

typedef struct BKCLContext* BKCLContext_t;

// clang-format off
BKCLResult_t bkcl_get_unique_id(BKCLUniqueId* id);
BKCLResult_t bkcl_init_rank(BKCLContext_t* c, int rank, int size, const BKCLUniqueId* id);
BKCLResult_t bkcl_destroy_context(BKCLContext_t c);
BKCLResult_t bkcl_comm_abort(BKCLContext_t c);
BKCLResult_t bkcl_all_reduce(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, BKCLOp op, XPUStream q);
BKCLResult_t bkcl_reduce(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, BKCLOp op, int root, XPUStream q);
BKCLResult_t bkcl_reduce_scatter(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, BKCLOp op, XPUStream q);
BKCLResult_t bkcl_broadcast(BKCLContext_t c, const void* s, void* r, size_t n, BKCLDataType dt, int root, XPUStream q);
BKCLResult_t bkcl_all_gather(BKCLContext_t c, const void* s, size_t n, void* r, BKCLDataType dt, XPUStream q);
BKCLResult_t bkcl_all_to_all(BKCLContext_t c, const void* s, size_t n, void* r, BKCLDataType dt, XPUStream q);
BKCLResult_t bkcl_send(BKCLContext_t c, const void* s, size_t n, int peer, BKCLDataType dt, XPUStream q);
BKCLResult_t bkcl_recv(BKCLContext_t c, void* r, size_t n, int peer, BKCLDataType dt, XPUStream q);
BKCLResult_t bkcl_group_start();
BKCLResult_t bkcl_group_end();
