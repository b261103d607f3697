// A pretend accelerator, shared by the vendors' stand-ins. It is strict on purpose:
// - the host faults if it touches device memory;
// - a stream does nothing until somebody waits for it, or for a few milliseconds;
// - a send blocks its stream until it is received, and a lost peer blocks it for ever;
// - bad handles, pointers, enums and overlaps are refused, and calls that do not match abort;
// - reductions run from the last rank to the first in their own type, and max and min drop NaN;
// - two processes must launch on their communicators in one order, and on one at a time;
// - a non-blocking communicator does nothing until it is polled, and takes no call meanwhile;
// - no communicator may be aborted while a thread is inside it;
// - most calls open a context on the thread's device, which aborts if a test has reserved it;
// - stream 2 is another on each thread, ordered only against the default stream.
#pragma once

#include <cstddef>
#include <initializer_list>

namespace machine {

enum Status { OK, NOT_READY, BAD_VALUE, BAD_DEVICE, NO_DEVICE, NO_MEMORY, UNSUPPORTED, BAD_USE, LOST };
enum Type { NO_TYPE, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 };
enum Op { NO_OP, SUM, PROD, MAX, MIN, AVG, SATURATING_SUM };
enum Direction { NO_DIRECTION, TO_DEVICE, TO_HOST, ON_DEVICE };
enum Kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, SEND, RECV };

struct Call {
  Kind kind;
  const void* source;
  void* target;
  size_t count;
  Type type;
  Op op;
  int rank;  // The root or the peer.
  void* comm;
  void* stream;
  bool may_be_in_place = true;
};

// Counts the call, and says whether a test has asked for it to fail.
bool sabotaged(const char* function);

Status count_devices(int* count);
Status current_device(int* ordinal);
Status select_device(int ordinal);
Status open_context(int ordinal);
Status use_context();  // That of the thread's device.
Status bus_of(int ordinal, int* bus);
Status bus_text(char* text, int length, int ordinal);
int device_of(const void* address);  // Negative for host memory.

Status allocate(void** address, size_t bytes, bool pinned);
Status release(void* address, bool pinned);
Status copy(void* target, size_t target_step, const void* source, size_t source_step, size_t width,
            size_t rows, Direction direction, void* stream);

Status new_stream(void** stream);
Status is_capturing(void* stream, int* capturing);
Status new_event(void** event);
Status record(void* event, void* stream);
Status query(void* event);
bool is_in_capturing_stream(void* event);
Status block_on(void* event);
Status stream_wait(void* stream, void* event);

Status new_id(void* id, size_t bytes);
Status connect(void** comm, const void* id, size_t bytes, int rank, int size, const char* disguise,
               bool blocking = true);
Status disconnect(void* comm, bool abort);
Status health(void* comm);  // NOT_READY while a non-blocking communicator is busy.
Status begin_group();
Status end_group();
Status submit(const Call& call);

const char* describe(Status status);

template <typename T>
struct Code {
  int theirs;
  T ours;
};

template <typename T>
T decode(int code, std::initializer_list<Code<T>> table) {
  for (const auto& entry : table)
    if (entry.theirs == code) return entry.ours;
  return T{};
}

}  // namespace machine

// The body of a vendor's function, whose file defines `code` to translate a Status.
#define RUN(expression) return code(machine::sabotaged(__func__) ? machine::LOST : (expression))
