// Reductions as a vendor might do them.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "internals.h"

namespace machine {
namespace {

template <typename T>
T combine(T a, T b, Op op) {
  if constexpr (std::is_integral_v<T>) {
    if (op == MAX || op == MIN) return op == MAX ? std::max(a, b) : std::min(a, b);
    if (op == PROD) return (T)((uint64_t)a * (uint64_t)b);
    using Limits = std::numeric_limits<T>;
    if (op == SATURATING_SUM) return std::clamp<double>((double)a + b, Limits::min(), Limits::max());
    return (T)((uint64_t)a + (uint64_t)b);
  } else {
    return op == MAX ? std::fmax(a, b) : op == MIN ? std::fmin(a, b) : op == PROD ? a * b : a + b;
  }
}

template <typename T>
struct Plain {
  using Stored = T;
  static T load(T value) { return value; }
  static T store(T value) { return value; }
};

struct Half {
  using Stored = _Float16;
  static float load(_Float16 value) { return value; }
  static _Float16 store(float value) { return value; }
};

struct Brain {
  using Stored = uint16_t;
  static float load(uint16_t value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    return memcpy(&result, &bits, 4), result;
  }
  static uint16_t store(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <typename Format>
void fold(Op op, char* total, const char* const* parts, int ranks, size_t count) {
  using Stored = typename Format::Stored;
  for (size_t i = 0; i < count; i++) {
    auto part = [&](int rank) {
      auto value = Format::load(((const Stored*)parts[rank])[i]);
      return op == AVG ? value * (decltype(value))(1.0 / ranks) : value;
    };
    Stored result = Format::store(part(ranks - 1));
    for (int rank = ranks - 2; rank >= 0; rank--)
      result = Format::store(combine<decltype(Format::load(0))>(Format::load(result), part(rank), op));
    ((Stored*)total)[i] = result;
  }
}

}  // namespace

size_t size_of(Type type) {
  const size_t sizes[] = {0, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
  return sizes[type];
}

void reduce(Type type, Op op, char* total, const char* const* parts, int ranks, size_t count) {
  decltype(&fold<Half>) folds[] = {
      nullptr,
      fold<Plain<int8_t>>, fold<Plain<uint8_t>>, fold<Plain<int16_t>>, fold<Plain<uint16_t>>,
      fold<Plain<int32_t>>, fold<Plain<uint32_t>>, fold<Plain<int64_t>>, fold<Plain<uint64_t>>,
      fold<Half>, fold<Brain>, fold<Plain<float>>, fold<Plain<double>>,
  };
  folds[type](op, total, parts, ranks, count);
}

}  // namespace machine
