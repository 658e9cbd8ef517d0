#pragma once

// Functions of one value that the kernels share. None branches, so loops of them vectorize.

#include <cmath>

#include "cuda/api/elements.h"

namespace sgang::cuda {

// Within 2 units in the last place, and 0 below -87. For x up to 88.
SGANG_ELEMENTWISE float exponential(float x) {
  // Adding 1.5 * 2^23 leaves x / ln 2, rounded, in the low bits.
  constexpr float shift = 12582912;
  const float shifted = x * 1.44269504F + shift;
  const float whole = shifted - shift;
  const float r = (x - whole * 0.693359375F) + whole * 2.12194440e-4F;
  const float square = r * r;
  const float tail = (0.5F + r * (1 / 6.0F)) + square * ((1 / 24.0F + r * (1 / 120.0F)) +
                                                         square * (1 / 720.0F + r * (1 / 5040.0F)));
  const auto power = same_bits<float>((same_bits<uint32_t>(shifted) + 127) << 23);
  const float result = (1 + (r + square * tail)) * power;
  return x < -87 ? 0 : result;
}

struct Sloped {
  float value;
  float slope;
};

// x times the normal distribution function, which is formula 26.2.17 of Abramowitz and Stegun.
// `bell` is exp(-x^2 / 2), and t is 1 / (1 + 0.2316419 |x|).
SGANG_ELEMENTWISE Sloped gelu_from(float x, float bell, float t) {
  const float density = 0.39894228F * bell;
  const float tail =
      density * t *
      (0.319381530F +
       t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const float below = x > 0 ? 1 - tail : tail;
  return {x * below, below + x * density};
}

SGANG_ELEMENTWISE Sloped gelu(float x) {
  return gelu_from(x, exponential(-0.5F * x * x), 1 / (1 + 0.2316419F * fabsf(x)));
}

// These two are for results that are rounded to 16 bits, and use a GPU's approximate instructions.
SGANG_ELEMENTWISE float quick_exponential(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return exponential(x);
#endif
}

SGANG_ELEMENTWISE Sloped quick_gelu(float x) {
#ifdef __CUDA_ARCH__
  return gelu_from(x, __expf(-0.5F * x * x), __fdividef(1, 1 + 0.2316419F * fabsf(x)));
#else
  return gelu(x);
#endif
}

// MurmurHash3's finalizer.
SGANG_ELEMENTWISE uint32_t stir(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6b;
  x = (x ^ (x >> 13)) * 0xc2b2ae35;
  return x ^ (x >> 16);
}

// Which values are dropped is a function of the sample's key, the site and the place in the sample.
struct Dropout {
  const uint32_t* keys = nullptr;  // by sample
  size_t rows_in_sample = 1;
  uint32_t site = 0;
  float rate = 0;

  struct Row {
    uint32_t key;
    uint32_t threshold;
    float gain;

    SGANG_ELEMENTWISE bool keeps(uint32_t i) const { return stir(key + i) >= threshold; }
    SGANG_ELEMENTWISE float operator()(uint32_t i, float x) const {
      return keeps(i) ? x * gain : 0;
    }
  };

  SGANG_ELEMENTWISE uint32_t key_of(size_t sample) const { return stir(keys[sample] + site); }
  SGANG_ELEMENTWISE Row in_place(uint32_t key, uint32_t place) const {
    return {stir(key + place), static_cast<uint32_t>(rate * 4294967296.0), 1 / (1 - rate)};
  }
  SGANG_ELEMENTWISE Row in_row(size_t row) const {
    if (rate == 0) return {0, 0, 1};
    return in_place(key_of(row / rows_in_sample), static_cast<uint32_t>(row % rows_in_sample));
  }
};

}  // namespace sgang::cuda
