#pragma once

// The loops around oneDNN's convolutions that have a faster form on the host than the common one.

#include "cuda/api/layer_kernels.h"

namespace sgang::engine::onednn {

using cuda::chose_none;

// Channels vary fastest.
struct ImageShape {
  size_t height = 0;
  size_t width = 0;
  size_t channels = 0;

  size_t size() const { return height * width * channels; }
};

// to[c][r] = from[r][c].
void transpose(const float* from, size_t rows, size_t columns, float* to);
void add(const float* from, size_t count, float* into);

// As cuda::Pool and cuda::Unpool, for `images` images. unpool() adds to dbias.
void pool(size_t images, ImageShape pooled, const float* full, const float* bias, float* y,
          int32_t* choice);
void unpool(size_t images, ImageShape pooled, const float* dy, const int32_t* choice, float* full,
            float* dbias);

}  // namespace sgang::engine::onednn
