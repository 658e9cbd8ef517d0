#include "base/error.h"
#include "base/memory.h"
#include "comm/core/buffer.h"

namespace sgang::comm {
namespace {

template <Reduction How, typename T>
SGANG_VECTORIZED void reduce_as(void* target, const void* source, size_t count) {
  T* __restrict into = static_cast<T*>(target);
  const T* __restrict from = static_cast<const T*>(source);
  for (size_t i = 0; i < count; ++i) into[i] = cuda::combine<How>(into[i], from[i]);
}

// One of the two is in another core's cache, which is too far away for the processor's own
// look-ahead.
template <Reduction How, typename T>
SGANG_VECTORIZED void reduce_both_as(void* one, void* other, size_t count) {
  constexpr size_t line = 64 / sizeof(T);
  constexpr size_t ahead = 32 * line;
  T* __restrict a = static_cast<T*>(one);
  T* __restrict b = static_cast<T*>(other);
  size_t first = 0;
  for (; first + ahead < count; first += line) {
    __builtin_prefetch(a + first + ahead, 1);
    __builtin_prefetch(b + first + ahead, 1);
#pragma omp simd
    for (size_t i = 0; i < line; ++i)
      a[first + i] = b[first + i] = cuda::combine<How>(a[first + i], b[first + i]);
  }
  for (size_t i = first; i < count; ++i) a[i] = b[i] = cuda::combine<How>(a[i], b[i]);
}

template <typename To, typename From>
SGANG_VECTORIZED void convert_as(void* target, const void* source, size_t count, double scale) {
  To* const to = static_cast<To*>(target);
  const From* const from = static_cast<const From*>(source);
#pragma omp simd
  for (size_t i = 0; i < count; ++i) to[i] = cuda::scaled<To>(from[i], scale);
}

}  // namespace

void reduce(void* into, const void* from, size_t count, DataType type, Reduction reduction) {
  cuda::with_type(type, [&]<typename T>(T) {
    if (reduction == Reduction::sum) reduce_as<Reduction::sum, T>(into, from, count);
    if (reduction == Reduction::min) reduce_as<Reduction::min, T>(into, from, count);
    if (reduction == Reduction::max) reduce_as<Reduction::max, T>(into, from, count);
  });
}

void reduce_both(void* one, void* other, size_t count, DataType type, Reduction reduction) {
  cuda::with_type(type, [&]<typename T>(T) {
    if (reduction == Reduction::sum) reduce_both_as<Reduction::sum, T>(one, other, count);
    if (reduction == Reduction::min) reduce_both_as<Reduction::min, T>(one, other, count);
    if (reduction == Reduction::max) reduce_both_as<Reduction::max, T>(one, other, count);
  });
}

void convert(const Buffer& to, const Buffer& from, double scale) {
  cuda::with_type(to.type, [&]<typename To>(To) {
    cuda::with_type(from.type, [&]<typename From>(From) {
      if constexpr (std::is_integral_v<To> || std::is_integral_v<From>) {
        throw Error("only real numbers can be scaled or converted");
      } else {
        convert_as<To, From>(to.data, from.data, from.count, scale);
      }
    });
  });
}

}  // namespace sgang::comm
