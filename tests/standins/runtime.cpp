// The machine's devices, memory, streams and events, and the controls that tests have over it.
#include <sys/mman.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "internals.h"

namespace machine {

// Nothing here is ever destroyed, as the streams' threads outlive main().
std::mutex& lock = *new std::mutex;

namespace {

using Clock = std::chrono::steady_clock;
constexpr auto LATENESS = std::chrono::milliseconds(4);

struct Region {
  char* bytes;
  size_t size;
  int device;  // Negative for pinned host memory.
};

struct Task {
  std::function<void()> run;
  Clock::time_point due;
};

struct Stream {
  int device;
  std::deque<Task> tasks;
  long queued = 0, finished = 0, wanted = 0;
  bool stalled = false, capturing = false;
  std::condition_variable bell, progress;
};

struct Event {
  int device;
  Stream* stream = nullptr;
  long position = 0;
};

auto& regions = *new std::map<const char*, Region>;
auto& streams = *new std::set<void*>;
auto& default_streams = *new std::map<int, Stream*>;
auto& events = *new std::set<void*>;
auto& calls = *new std::map<std::string, long>;
auto& sabotage = *new std::set<std::string>;
auto& thread_streams = *new std::set<Stream*>;
auto& reserved = *new std::set<int>;
thread_local int current = 0;

void need_context(int ordinal) {
  if (reserved.count(ordinal)) die("a context was opened on a device that another process owns");
}

int device_count() {
  const char* text = getenv("STANDIN_DEVICES");
  return text ? atoi(text) : 8;
}

void serve(Stream* stream) {
  Locked held(lock);
  for (;;) {
    if (stream->tasks.empty() || stream->stalled) {
      stream->bell.wait(held);
    } else if (stream->wanted <= stream->finished && Clock::now() < stream->tasks.front().due) {
      stream->bell.wait_until(held, stream->tasks.front().due);
    } else {
      auto run = std::move(stream->tasks.front().run);
      stream->tasks.pop_front();
      held.unlock();
      run();
      run = nullptr;
      held.lock();
      stream->finished++;
      stream->progress.notify_all();
    }
  }
}

Stream* start_stream() {
  need_context(current);
  auto* stream = new Stream{current};
  streams.insert(stream);
  std::thread(serve, stream).detach();
  return stream;
}

// Handles 0 and 1 mean the current device's default stream, and 2 this thread's own.
Stream* find_stream(void* handle) {
  need_context(current);
  if ((size_t)handle > 2) return streams.count(handle) ? (Stream*)handle : nullptr;
  thread_local std::map<int, Stream*> own;
  auto& stream = ((size_t)handle == 2 ? own : default_streams)[current];
  if (!stream) stream = start_stream();
  if ((size_t)handle == 2) thread_streams.insert(stream);
  return stream;
}

bool hurry(Stream* stream, long position) {
  if (!stream || stream->finished >= position) return true;
  if (stream->wanted < position) {
    stream->wanted = position;
    stream->bell.notify_one();
  }
  return false;
}

void await(Stream* stream, long position) {
  Locked held(lock);
  while (!hurry(stream, position)) stream->progress.wait(held);
}

void push(Stream* stream, std::function<void()> task) {
  stream->tasks.push_back({std::move(task), Clock::now() + LATENESS});
  if (++stream->queued == stream->finished + 1) stream->bell.notify_one();
}

// The default stream waits for the threads' own streams, and each of those for it.
void join_implicitly(Stream* stream) {
  Stream* legacy = default_streams[stream->device];
  std::vector<Stream*> others;
  if (stream == legacy) others.assign(thread_streams.begin(), thread_streams.end());
  if (legacy && thread_streams.count(stream)) others = {legacy};
  for (Stream* other : others)
    if (other->device == stream->device && other->finished < other->queued)
      push(stream, [other, position = other->queued] { await(other, position); });
}

const Region* find_region(const void* address, size_t bytes, size_t* offset) {
  auto found = regions.upper_bound((const char*)address);
  if (found == regions.begin()) return nullptr;
  *offset = (const char*)address - (--found)->first;
  return *offset + bytes <= found->second.size ? &found->second : nullptr;
}

}  // namespace

void die(const char* reason) {
  fprintf(stderr, "stand-in device: %s\n", reason);
  abort();
}

const char* describe(Status status) {
  const char* texts[] = {"no error", "not ready", "invalid argument", "invalid device",
                         "no device is present", "out of memory", "unsupported",
                         "invalid usage", "the hardware has gone away"};
  return texts[status];
}

bool sabotaged(const char* function) {
  Locked held(lock);
  calls[function]++;
  return sabotage.count(function);
}

void tally(const char* name, long amount) {
  Locked held(lock);
  calls[name] += amount;
}

Status count_devices(int* count) { return (*count = device_count()) ? OK : NO_DEVICE; }

Status current_device(int* ordinal) { return *ordinal = current, OK; }

Status select_device(int ordinal) {
  if (ordinal < 0 || ordinal >= device_count()) return BAD_DEVICE;
  return current = ordinal, OK;
}

Status open_context(int ordinal) {
  if (ordinal < 0 || ordinal >= device_count()) return BAD_DEVICE;
  Locked held(lock);
  return need_context(ordinal), OK;
}

Status use_context() { return open_context(current); }

Status bus_of(int ordinal, int* bus) {
  return *bus = 0x17 + ordinal, ordinal >= 0 && ordinal < device_count() ? OK : BAD_DEVICE;
}

Status bus_text(char* text, int length, int ordinal) {
  int bus;
  Status status = bus_of(ordinal, &bus);
  snprintf(text, length, "0000:%02x:00.0", bus);
  return status;
}

char* backing(const void* address, size_t bytes, int device) {
  Locked held(lock);
  size_t offset;
  const Region* region = find_region(address, bytes, &offset);
  return region && region->device == device ? region->bytes + offset : nullptr;
}

int device_of(const void* address) {
  Locked held(lock);
  size_t offset;
  const Region* region = find_region(address, 1, &offset);
  return region ? region->device : -1;
}

Status allocate(void** address, size_t bytes, bool pinned) {
  if (!bytes || use_context()) return BAD_VALUE;
  char* real = bytes >> 32 ? nullptr : (char*)malloc(bytes);
  if (!real) return NO_MEMORY;
  memset(real, 0xCD, bytes);
  *address = pinned ? real : mmap(nullptr, bytes + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Locked held(lock);
  regions[(char*)*address] = {real, bytes, pinned ? -1 : current};
  return OK;
}

// Unlike cudaFree, it does not wait for the streams.
Status release(void* address, bool pinned) {
  Locked held(lock);
  auto found = regions.find((char*)address);
  if (found == regions.end() || found->second.device != (pinned ? -1 : current)) return BAD_VALUE;
  if (!pinned) munmap(address, found->second.size + 1);
  free(found->second.bytes);
  regions.erase(found);
  return OK;
}

Status enqueue(void* handle, std::function<void()> task) {
  Locked held(lock);
  Stream* stream = find_stream(handle);
  if (!stream) return BAD_VALUE;
  if (stream->device != current) return BAD_DEVICE;
  if (stream->capturing) die("work was queued on a stream that is capturing a graph");
  join_implicitly(stream);
  push(stream, std::move(task));
  return OK;
}

Status copy(void* target, size_t target_step, const void* source, size_t source_step, size_t width,
            size_t rows, Direction direction, void* stream) {
  if (!direction || !width || !rows || width > target_step || width > source_step) return BAD_VALUE;
  int there = direction == TO_HOST ? -1 : current, here = direction == TO_DEVICE ? -1 : current;
  size_t written = (rows - 1) * target_step + width, read = (rows - 1) * source_step + width;
  if (!backing(target, written, there) || !backing(source, read, here)) return BAD_VALUE;
  if (rows == 1 && (char*)target < (char*)source + width && (char*)source < (char*)target + width)
    return BAD_VALUE;
  if (direction == TO_HOST) tally("bytes to the host", width * rows);
  return enqueue(stream, [=] {
    char *to = backing(target, written, there), *from = backing(source, read, here);
    if (!to || !from) die("memory was freed before a copy had used it");
    for (size_t row = 0; row < rows; row++)
      memcpy(to + row * target_step, from + row * source_step, width);
  });
}

Status new_stream(void** stream) {
  Locked held(lock);
  return *stream = start_stream(), OK;
}

Status is_capturing(void* handle, int* capturing) {
  Locked held(lock);
  Stream* stream = find_stream(handle);
  return stream ? (*capturing = stream->capturing, OK) : BAD_VALUE;
}

Status new_event(void** event) {
  Locked held(lock);
  need_context(current);
  events.insert(*event = new Event{current});
  return OK;
}

Status record(void* handle, void* stream_handle) {
  Locked held(lock);
  Stream* stream = find_stream(stream_handle);
  if (!stream || !events.count(handle)) return BAD_VALUE;
  auto* event = (Event*)handle;
  if (event->device != stream->device) return BAD_DEVICE;
  if (stream->capturing) die("an event was recorded on a stream that is capturing a graph");
  join_implicitly(stream);
  event->stream = stream, event->position = stream->queued;
  return OK;
}

static bool look_up(void* handle, Event* copy) {
  Locked held(lock);
  need_context(current);
  return events.count(handle) && (*copy = *(Event*)handle, true);
}

Status query(void* handle) {
  Event event;
  if (!look_up(handle, &event)) return BAD_VALUE;
  Locked held(lock);
  return hurry(event.stream, event.position) ? OK : NOT_READY;
}

bool is_in_capturing_stream(void* handle) {
  Locked held(lock);
  return events.count(handle) && ((Event*)handle)->stream && ((Event*)handle)->stream->capturing;
}

Status block_on(void* handle) {
  Event event;
  if (!look_up(handle, &event)) return BAD_VALUE;
  await(event.stream, event.position);
  return OK;
}

Status stream_wait(void* stream, void* handle) {
  Event event;
  if (!look_up(handle, &event)) return BAD_VALUE;
  return enqueue(stream, [=] { await(event.stream, event.position); });
}

}  // namespace machine

using namespace machine;

extern "C" {

long standin_calls(const char* function) {
  Locked held(lock);
  return calls[function];
}

void standin_sabotage(const char* function, int on) {
  Locked held(lock);
  on ? (void)sabotage.insert(function) : (void)sabotage.erase(function);
}

// As if another process had the device, in exclusive mode.
void standin_reserve(int ordinal) {
  Locked held(lock);
  reserved.insert(ordinal);
}

void standin_stall(void* handle, int on) {
  Locked held(lock);
  Stream* stream = find_stream(handle);
  stream->stalled = on;
  stream->bell.notify_one();
}

// A handle for the stream that means the same on every thread.
void* standin_resolve(void* handle) {
  Locked held(lock);
  return find_stream(handle);
}

void standin_capture(void* handle, int on) {
  Locked held(lock);
  find_stream(handle)->capturing = on;
}

// How many steps a stream has yet to finish.
long standin_backlog(void* handle) {
  Locked held(lock);
  Stream* stream = find_stream(handle);
  return stream->queued - stream->finished;
}

long standin_resources() {
  Locked held(lock);
  return regions.size() + streams.size() + events.size();
}

// What a pretend framework needs in order to run kernels of its own.
int standin_select(int ordinal) { return std::exchange(current, ordinal); }

void standin_drain(void* handle) {
  Locked held(lock);
  Stream* stream = find_stream(handle);
  join_implicitly(stream);
  long position = stream->queued;
  held.unlock();
  await(stream, position);
}

void* standin_backing(void* address) { return backing(address, 0, device_of(address)); }
}
