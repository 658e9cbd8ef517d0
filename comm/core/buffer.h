#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

namespace sgang::comm {

enum class DataType : uint8_t { byte, int32, int64, float32, float64 };
enum class Reduction : uint8_t { sum, min, max };
enum class Memory : uint8_t { host, device };

constexpr size_t size_of(DataType type) {
  switch (type) {
    case DataType::byte:
      return 1;
    case DataType::int32:
    case DataType::float32:
      return 4;
    case DataType::int64:
    case DataType::float64:
      return 8;
  }
  return 1;
}

// Memory that an operation reads or writes in place. It does not own it.
struct Buffer {
  void* data = nullptr;
  size_t count = 0;
  DataType type = DataType::byte;
  Memory memory = Memory::host;

  // Values that are not numbers travel as bytes.
  template <typename T, size_t Extent>
  static Buffer of(std::span<T, Extent> values) {
    static_assert(std::is_trivially_copyable_v<T>);
    constexpr DataType kind = std::is_same_v<T, float>     ? DataType::float32
                              : std::is_same_v<T, double>  ? DataType::float64
                              : std::is_same_v<T, int32_t> ? DataType::int32
                              : std::is_same_v<T, int64_t> ? DataType::int64
                                                           : DataType::byte;
    return {.data = values.data(), .count = values.size_bytes() / size_of(kind), .type = kind};
  }
};

// into[i] = reduction(into[i], from[i]) for `count` values in host memory.
void reduce(void* into, const void* from, size_t count, DataType type, Reduction reduction);

}  // namespace sgang::comm
