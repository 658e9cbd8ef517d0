#include "engine/onednn/sparse_backward.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/memory.h"
#include "engine/onednn/kernels.h"

namespace sgang::engine::onednn {
namespace {

using Lanes =
    float __attribute__((vector_size(sparse_lanes * sizeof(float)), aligned(4), may_alias));

// A gradient that is not zero, and where in the input its 3x3 patch starts.
struct Hit {
  uint32_t patch;
  float gradient;
};

// The hits of output channel c are hits[starts[c]] up to hits[starts[c + 1]].
struct Hits {
  std::vector<Hit> hits;
  std::vector<uint32_t> starts;
};

// Without a branch, which would be mispredicted half of the time.
void collect(const SparseBackward& layer, const float* dy, const int32_t* choice, Hits& found) {
  const auto [height, width, channels] = layer.pooled;
  const auto pixel = static_cast<uint32_t>(layer.input.channels);
  const auto row = static_cast<uint32_t>(layer.input.width) * pixel;
  const std::array<uint32_t, chose_none + 1> corner{0, pixel, row, row + pixel, 0};
  found.hits.resize(layer.pooled.size() + 1);
  found.starts.resize(channels + 1);
  Hit* const hits = found.hits.data();
  uint32_t count = 0;
  for (size_t c = 0; c < channels; ++c) {
    size_t at = c;
    for (uint32_t h = 0; h < height; ++h) {
      for (uint32_t w = 0; w < width; ++w, at += channels) {
        hits[count] = {2 * (h * row + w * pixel) + corner[choice[at]], dy[at]};
        count += choice[at] != chose_none ? 1 : 0;
      }
    }
    found.starts[c + 1] = count;
  }
}

// In both of these, nine vectors, one for each tap, stay in registers over all of a channel's hits.

SGANG_VECTORIZED void to_weights(std::span<const Hit> hits, ImageShape input, const float* x,
                                 float* filter) {
  const size_t pixel = input.channels;
  const size_t row = input.width * pixel;
  for (size_t lane = 0; lane < pixel; lane += sparse_lanes) {
    Lanes sums[9] = {};
    for (const auto [patch, gradient] : hits) {
#pragma GCC unroll 9
      for (size_t tap = 0; tap < 9; ++tap) {
        sums[tap] += gradient * *reinterpret_cast<const Lanes*>(x + lane + patch + tap / 3 * row +
                                                                tap % 3 * pixel);
      }
    }
#pragma GCC unroll 9
    for (size_t tap = 0; tap < 9; ++tap)
      *reinterpret_cast<Lanes*>(filter + lane + tap * pixel) += sums[tap];
  }
}

SGANG_VECTORIZED void to_input(std::span<const Hit> hits, ImageShape input, const float* filter,
                               float* dx) {
  const size_t pixel = input.channels;
  const size_t row = input.width * pixel;
  for (size_t lane = 0; lane < pixel; lane += sparse_lanes) {
    Lanes taps[9];
#pragma GCC unroll 9
    for (size_t tap = 0; tap < 9; ++tap)
      taps[tap] = *reinterpret_cast<const Lanes*>(filter + lane + tap * pixel);
    for (const auto [patch, gradient] : hits) {
#pragma GCC unroll 9
      for (size_t tap = 0; tap < 9; ++tap) {
        *reinterpret_cast<Lanes*>(dx + lane + patch + tap / 3 * row + tap % 3 * pixel) +=
            gradient * taps[tap];
      }
    }
  }
}

}  // namespace

void sparse_backward(const SparseBackward& layer, const float* x, const float* dy,
                     const int32_t* choice, float* dx) {
  thread_local Hits found;
  collect(layer, dy, choice, found);
  const size_t filter = 9 * layer.input.channels;
  const auto hits_of = [](size_t channel) {
    return std::span<const Hit>(&found.hits[found.starts[channel]],
                                &found.hits[found.starts[channel + 1]]);
  };
  // Two passes, so that x and dx each have the first-level cache to themselves.
  for (size_t c = 0; c < layer.pooled.channels; ++c) {
    float sum = 0;
    for (const Hit& hit : hits_of(c)) sum += hit.gradient;
    layer.dbias[c] += sum;
    to_weights(hits_of(c), layer.input, x, layer.dweights + c * filter);
  }
  if (dx == nullptr) return;
  std::fill_n(dx, layer.input.size(), 0.0F);
  for (size_t c = 0; c < layer.pooled.channels; ++c) {
    to_input(hits_of(c), layer.input, layer.weights + c * filter, dx);
  }
}

}  // namespace sgang::engine::onednn
