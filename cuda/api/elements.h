#pragma once

// Arithmetic on single values, written once for the host and the device.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define SGANG_ELEMENTWISE __host__ __device__ __forceinline__
#else
#define SGANG_ELEMENTWISE [[gnu::always_inline]] inline
#endif

namespace sgang::cuda {

enum class DataType : uint8_t { byte, int32, int64, float16, bfloat16, float32, float64 };
enum class Reduction : uint8_t { sum, min, max };

enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

// Calls `visit` with a value of the C++ type.
template <typename Visit>
constexpr auto with_type(DataType type, const Visit& visit) {
  switch (type) {
    case DataType::int32:
      return visit(int32_t{});
    case DataType::int64:
      return visit(int64_t{});
    case DataType::float16:
      return visit(Half{});
    case DataType::bfloat16:
      return visit(BFloat16{});
    case DataType::float32:
      return visit(float{});
    case DataType::float64:
      return visit(double{});
    case DataType::byte:
      break;
  }
  return visit(uint8_t{});
}

constexpr size_t size_of(DataType type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

constexpr bool is_real(DataType type) { return type >= DataType::float16; }

template <typename To, typename From>
SGANG_ELEMENTWISE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The 16-bit conversions choose among results and do not branch, so that loops of them vectorize.
// No denormal float takes part, since the engine has the processor flush those.
template <typename T>
SGANG_ELEMENTWISE auto widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return same_bits<float>(static_cast<uint32_t>(value) << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    const auto bits = static_cast<uint32_t>(value);
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23);
    // A half's last place is worth as much as that of a float near 0.5.
    const auto tiny = same_bits<uint32_t>(same_bits<float>(size | 126U << 23) - 0.5F);
    return same_bits<float>((size < 0x400 ? tiny : normal) | (bits & 0x8000) << 16);
  } else {
    return value;
  }
}

// Rounds to the nearest, and a tie to even.
template <typename T, typename Wide>
SGANG_ELEMENTWISE T narrow(Wide value) {
  if constexpr (std::is_enum_v<T>) {
    const auto bits = same_bits<uint32_t>(static_cast<float>(value));
    const uint32_t size = bits & 0x7fffffff;
    const bool nan = size > 0x7f800000;
    if constexpr (std::is_same_v<T, BFloat16>) {
      return static_cast<T>(nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    } else {
      const uint32_t normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
      const uint32_t tiny = same_bits<uint32_t>(same_bits<float>(size) + 0.5F) - (126U << 23);
      const uint32_t finite = size < 113U << 23 ? tiny : (size >= 143U << 23 ? 0x7c00 : normal);
      return static_cast<T>(nan ? 0x7e00 : finite | (bits >> 16 & 0x8000));
    }
  } else {
    return static_cast<T>(value);
  }
}

// A NaN wins from either side and -0 is less than 0, so that two ranks that swap their values get
// the same. Integers wrap.
template <Reduction How, typename T>
SGANG_ELEMENTWISE T combine(T left, T right) {
  const auto a = widen(left);
  const auto b = widen(right);
  if constexpr (How != Reduction::sum) {
    bool second = How == Reduction::min ? b < a : b > a;
    if constexpr (!std::is_integral_v<T>) {
      using Signed = std::conditional_t<sizeof b == 8, int64_t, int32_t>;
      second |= a == b && (same_bits<Signed>(b) < 0) == (How == Reduction::min);
    }
    return second || b != b ? right : left;  // NOLINT(misc-redundant-expression): is it NaN?
  } else if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    return static_cast<T>(static_cast<Unsigned>(a) + static_cast<Unsigned>(b));
  } else {
    return narrow<T>(a + b);
  }
}

// Between real types.
template <typename To, typename From>
SGANG_ELEMENTWISE To scaled(From value, double scale) {
  const auto wide = widen(value);
  return narrow<To>(wide * static_cast<decltype(wide)>(scale));
}

}  // namespace sgang::cuda
