#pragma once

// The backward pass of a convolution that ReLU and 2x2 max pooling follow.
//
// Pooling passes a gradient to one place in four, and ReLU stops about half of those. A dense
// convolution would spend most of its time on the zeros, so this visits only the rest.

#include "engine/onednn/kernels.h"

namespace sgang::engine::onednn {

// The input's channels must be a multiple of this.
inline constexpr size_t sparse_lanes = 16;

// Weights and their gradients are [output channel][3][3][input channel].
struct SparseBackward {
  ImageShape input;
  ImageShape pooled;
  const float* weights = nullptr;
  float* dweights = nullptr;  // added to
  float* dbias = nullptr;     // added to
};

// For one image. `choice` is as pool() left it. dx is overwritten, unless it is null.
void sparse_backward(const SparseBackward& layer, const float* x, const float* dy,
                     const int32_t* choice, float* dx);

}  // namespace sgang::engine::onednn
