// What the machine's runtime and its collectives share.
#pragma once

#include <functional>
#include <mutex>

#include "machine.h"

namespace machine {

extern std::mutex& lock;
using Locked = std::unique_lock<std::mutex>;

[[noreturn]] void die(const char* reason);

// Adds to a count that tests can read.
void tally(const char* name, long amount);

// The bytes behind `bytes` at a device address on `device`, or null if there are none.
char* backing(const void* address, size_t bytes, int device);

// Checks that the stream belongs to the current device.
Status enqueue(void* stream, std::function<void()> task);

void reduce(Type type, Op op, char* total, const char* const* parts, int ranks, size_t count);
size_t size_of(Type type);

}  // namespace machine
