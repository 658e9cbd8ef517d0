#pragma once

// Kernels on 16-bit activations work on packs of eight neighbouring values, which a GPU's thread
// loads at once. Like those of team.h they are written once, in one of two forms. Both cut the rows
// into strips, and T is the 16-bit type.
//
// By packs: `run<T>(strip, column)` is called for each strip and the first column of each pack.
//
// By strips: `run<T>(team, strip)` is called for each strip. The team has a member for each pack:
//   team.each(f)          calls f(column)
//   team.sum(f)           the sum of f(column), a float or a Pair, known to the whole team
//   team.largest(f)       the greatest f(column), likewise
//   team.once(f)          calls f()
//   team.hold()           a pack of zeros for each column, which only that column's member sees
//
// A sum down the columns is left as one row for each strip, for SumColumns to finish.

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "cuda/api/elements.h"

namespace sgang::cuda {

inline constexpr uint32_t pack_size = 8;

template <typename T>
struct alignas(16) PackOf {
  T values[pack_size];

  SGANG_ELEMENTWISE T& operator[](uint32_t i) { return values[i]; }
  SGANG_ELEMENTWISE const T& operator[](uint32_t i) const { return values[i]; }
};
using Pack = PackOf<float>;

struct Pair {
  float first, second;

  SGANG_ELEMENTWISE Pair operator+(Pair other) const {
    return {first + other.first, second + other.second};
  }
};

// The pack that starts at value `at` of an array of T.
template <typename T>
SGANG_ELEMENTWISE Pack load(const void* array, size_t at) {
  const T* const from = static_cast<const T*>(array) + at;
  PackOf<T> stored;
#ifdef __CUDA_ARCH__
  for (size_t i = 0; i < sizeof stored / 16; ++i)
    reinterpret_cast<uint4*>(&stored)[i] = reinterpret_cast<const uint4*>(from)[i];
#else
  memcpy(&stored, from, sizeof stored);
#endif
  Pack pack;
  for (uint32_t i = 0; i < pack_size; ++i) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, Half>) {
      pack[i] = __half2float(same_bits<__half>(stored[i]));
      continue;
    }
#endif
    pack[i] = widen(stored[i]);
  }
  return pack;
}

template <typename T>
SGANG_ELEMENTWISE void store(void* array, size_t at, const Pack& pack) {
  T* const to = static_cast<T*>(array) + at;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    reinterpret_cast<float4*>(to)[0] = {pack[0], pack[1], pack[2], pack[3]};
    reinterpret_cast<float4*>(to)[1] = {pack[4], pack[5], pack[6], pack[7]};
  } else {
    const auto two = [&](uint32_t i) {
      if constexpr (std::is_same_v<T, Half>) {
        return same_bits<uint32_t>(__half2_raw(__floats2half2_rn(pack[i], pack[i + 1])));
      } else {
        return same_bits<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(pack[i], pack[i + 1])));
      }
    };
    *reinterpret_cast<uint4*>(to) = {two(0), two(2), two(4), two(6)};
  }
#else
  for (uint32_t i = 0; i < pack_size; ++i) to[i] = narrow<T>(pack[i]);
#endif
}

struct Strips {
  size_t rows = 0;
  uint32_t width = 0;   // a multiple of pack_size
  uint32_t height = 1;  // of a strip

  SGANG_ELEMENTWISE size_t strips() const { return (rows + height - 1) / height; }
  SGANG_ELEMENTWISE size_t end_of(size_t strip) const {
    return (strip + 1) * height < rows ? (strip + 1) * height : rows;
  }
};

struct ByPacks : Strips {};

struct ByStrips : Strips {
  static constexpr uint32_t widest = 4096;
};

}  // namespace sgang::cuda
