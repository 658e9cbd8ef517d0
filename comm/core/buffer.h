#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "base/memory.h"
#include "cuda/api/device.h"

namespace sgang::comm {

using cuda::DataType;
using cuda::Reduction;
using cuda::size_of;

enum class Memory : uint8_t { host, device };

// Memory that an operation reads or writes in place. It does not own it.
struct Buffer {
  void* data = nullptr;
  size_t count = 0;
  DataType type = DataType::byte;
  Memory memory = Memory::host;

  size_t bytes() const { return count * size_of(type); }
  Buffer part(size_t first, size_t length) const {
    return {static_cast<char*>(data) + first * size_of(type), length, type, memory};
  }

  // Values that are not numbers travel as bytes.
  template <typename T, size_t Extent>
  static Buffer of(std::span<T, Extent> values) {
    static_assert(std::is_trivially_copyable_v<T>);
    constexpr DataType kind = std::is_same_v<T, float>            ? DataType::float32
                              : std::is_same_v<T, double>         ? DataType::float64
                              : std::is_same_v<T, cuda::Half>     ? DataType::float16
                              : std::is_same_v<T, cuda::BFloat16> ? DataType::bfloat16
                              : std::is_same_v<T, int32_t>        ? DataType::int32
                              : std::is_same_v<T, int64_t>        ? DataType::int64
                                                                  : DataType::byte;
    return {.data = values.data(), .count = values.size_bytes() / size_of(kind), .type = kind};
  }
};

// On the device, or with none, on the host.
inline cuda::Memory allocate(cuda::Device* device, size_t bytes) {
  return device != nullptr ? device->allocate(bytes) : allocate_zeros(bytes);
}

// into[i] = reduction(into[i], from[i]) for `count` values in host memory.
void reduce(void* into, const void* from, size_t count, DataType type, Reduction reduction);
// The same, leaving the result in both.
void reduce_both(void* one, void* other, size_t count, DataType type, Reduction reduction);
// to[i] = from[i] * scale in host memory, between real types. With one type, it may be in place.
void convert(const Buffer& to, const Buffer& from, double scale);

}  // namespace sgang::comm
