// A custom-device plug-in that gives the real Paddle the stand-in MLU. It has the one kernel
// that Paddle insists on; for the others Paddle falls back to those of the CPU.
#include <cstdint>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/all.h"

extern "C" {
int cnrtGetDeviceCount(unsigned*), cnrtGetDevice(int*), cnrtSetDevice(int);
int cnrtMalloc(void**, size_t), cnrtFree(void*), cnrtQueueCreate(void**);
int cnrtNotifierCreate(void**), cnrtPlaceNotifier(void*, void*), cnrtQueryNotifier(void*);
int cnrtQueueWaitNotifier(void*, void*, unsigned);
int standin_select(int);
void standin_drain(void*);
void* standin_backing(const void*);
}

// As in Cambricon's plug-in, a stream is not a queue but leads to one.
struct C_Stream_st {
  void *handle, *op_handle, *queue;
};

namespace {

struct On {
  int before;
  On(C_Device device) : before(standin_select(device->id)) {}
  ~On() { standin_select(before); }
};

C_Status checked(int status) { return status ? C_FAILED : C_SUCCESS; }

C_Status drain(C_Device device, C_Stream stream) {
  On on(device);
  return standin_drain(stream ? stream->queue : nullptr), C_SUCCESS;
}

// A copy waits for its own stream, and for nothing else.
template <bool to_device, bool from_device>
C_Status copy(C_Device device, C_Stream stream, void* target, const void* source, size_t size) {
  drain(device, stream);
  if (size) memcpy(to_device ? standin_backing(target) : target, from_device ? standin_backing(source) : source, size);
  return C_SUCCESS;
}

template <bool to_device, bool from_device>
C_Status copy_now(C_Device device, void* target, const void* source, size_t size) {
  return copy<to_device, from_device>(device, nullptr, target, source, size);
}

template <typename T>
void contiguous(const phi::Context& context, const phi::DenseTensor& input, phi::DenseTensor* out) {
  auto lengths = input.dims(), steps = input.strides(), dense = steps;
  for (int64_t axis = lengths.size(), step = 1; axis--; step *= lengths[axis]) dense[axis] = step;
  out->Resize(lengths), out->set_strides(dense), out->set_offset(0);
  T* target = (T*)standin_backing(context.Alloc<T>(out));
  if (!input.numel()) return;
  standin_drain(((C_Stream)context.stream())->queue);
  const T* source = (T*)standin_backing(input.data<T>());
  for (int64_t i = 0; i < input.numel(); i++) {
    int64_t place = 0;
    for (size_t axis = 0; axis < lengths.size(); axis++) place += i / dense[axis] % lengths[axis] * steps[axis];
    target[i] = source[place];
  }
}

}  // namespace

PD_BUILD_PHI_KERNEL(contiguous, mlu, ALL_LAYOUT, contiguous, bool, int8_t, int16_t, int32_t, int64_t,
                    float, double) {}

// clang-format off
void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = (char*)"mlu";
  params->sub_device_type = (char*)"stand-in";
  auto& api = *params->interface;
  auto nothing = [](auto...) { return C_SUCCESS; };
  api.initialize = api.finalize = [] { return C_SUCCESS; };
  api.init_device = api.deinit_device = api.synchronize_device = nothing;
  api.destroy_stream = nothing;
  api.destroy_event = nothing;
  api.get_device_count = [](size_t* count) { unsigned n; cnrtGetDeviceCount(&n); return *count = n, C_SUCCESS; };
  api.get_device_list = [](size_t* list) { unsigned n; for (cnrtGetDeviceCount(&n); n--;) list[n] = n; return C_SUCCESS; };
  api.set_device = [](C_Device d) { return checked(cnrtSetDevice(d->id)); };
  api.get_device = [](C_Device d) { return checked(cnrtGetDevice(&d->id)); };
  api.create_stream = [](C_Device d, C_Stream* q) { On on(d); return checked(cnrtQueueCreate(&(*q = new C_Stream_st{})->queue)); };
  api.synchronize_stream = drain;
  api.create_event = [](C_Device d, C_Event* e) { On on(d); return checked(cnrtNotifierCreate((void**)e)); };
  api.record_event = [](C_Device d, C_Stream q, C_Event e) { On on(d); return checked(cnrtPlaceNotifier(e, q->queue)); };
  api.query_event = [](C_Device d, C_Event e) { On on(d); return checked(cnrtQueryNotifier(e)); };
  api.synchronize_event = [](C_Device d, C_Event e) { On on(d); while (cnrtQueryNotifier(e) == 1) {} return C_SUCCESS; };
  api.stream_wait_event = [](C_Device d, C_Stream q, C_Event e) { On on(d); return checked(cnrtQueueWaitNotifier(e, q->queue, 0)); };
  api.device_memory_allocate = [](C_Device d, void** p, size_t n) { On on(d); return checked(cnrtMalloc(p, n)); };
  api.device_memory_deallocate = [](C_Device d, void* p, size_t) { On on(d); return checked(cnrtFree(p)); };
  api.device_memory_stats = [](C_Device, size_t* total, size_t* free) { return *total = *free = 1 << 30, C_SUCCESS; };
  api.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 512, C_SUCCESS; };
  api.memory_copy_h2d = copy_now<true, false>, api.async_memory_copy_h2d = copy<true, false>;
  api.memory_copy_d2h = copy_now<false, true>, api.async_memory_copy_d2h = copy<false, true>;
  api.memory_copy_d2d = copy_now<true, true>, api.async_memory_copy_d2d = copy<true, true>;
}
