#include "engine/onednn/kernels.h"

#include "base/memory.h"

namespace sgang::engine::onednn {
namespace {

using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

inline void transpose_tile(const float* from, size_t from_stride, float* to, size_t to_stride) {
  const auto row = [&](size_t i) { return *reinterpret_cast<const Four*>(from + i * from_stride); };
  const auto column = [&](size_t i) { return reinterpret_cast<Four*>(to + i * to_stride); };
  const Four low01 = __builtin_shufflevector(row(0), row(1), 0, 4, 1, 5);
  const Four high01 = __builtin_shufflevector(row(0), row(1), 2, 6, 3, 7);
  const Four low23 = __builtin_shufflevector(row(2), row(3), 0, 4, 1, 5);
  const Four high23 = __builtin_shufflevector(row(2), row(3), 2, 6, 3, 7);
  *column(0) = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
  *column(1) = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
  *column(2) = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
  *column(3) = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
}

}  // namespace

SGANG_VECTORIZED void transpose(const float* __restrict from, size_t rows, size_t columns,
                                float* __restrict to) {
  const size_t tiled_rows = rows / 4 * 4;
  const size_t tiled_columns = columns / 4 * 4;
  for (size_t r = 0; r < tiled_rows; r += 4) {
    for (size_t c = 0; c < tiled_columns; c += 4) {
      transpose_tile(from + r * columns + c, columns, to + c * rows + r, rows);
    }
  }
  for (size_t r = 0; r < rows; ++r) {
    for (size_t c = r < tiled_rows ? tiled_columns : 0; c < columns; ++c) {
      to[c * rows + r] = from[r * columns + c];
    }
  }
}

SGANG_VECTORIZED void add(const float* __restrict from, size_t count, float* __restrict into) {
  for (size_t i = 0; i < count; ++i) into[i] += from[i];
}

SGANG_VECTORIZED void pool(size_t images, ImageShape pooled, const float* __restrict full,
                           const float* __restrict bias, float* __restrict y,
                           int32_t* __restrict choice) {
  const size_t channels = pooled.channels;
  const size_t row = 2 * pooled.width * channels;
  for (size_t h = 0; h < images * pooled.height; ++h, full += row) {
    for (size_t w = 0; w < pooled.width; ++w) {
#pragma omp simd
      for (size_t c = 0; c < channels; ++c) {
        const float a = full[c];
        const float b = full[channels + c];
        const float d = full[row + c];
        const float e = full[row + channels + c];
        const float top = b > a ? b : a;
        const float bottom = e > d ? e : d;
        const int32_t which = bottom > top ? (e > d ? 3 : 2) : (b > a ? 1 : 0);
        const float value = (bottom > top ? bottom : top) + bias[c];
        y[c] = value < 0 ? 0 : value;
        choice[c] = value > 0 ? which : chose_none;
      }
      full += 2 * channels;
      y += channels;
      choice += channels;
    }
  }
}

SGANG_VECTORIZED void unpool(size_t images, ImageShape pooled, const float* __restrict dy,
                             const int32_t* __restrict choice, float* __restrict full,
                             float* __restrict dbias) {
  const size_t channels = pooled.channels;
  const size_t row = 2 * pooled.width * channels;
  for (size_t h = 0; h < images * pooled.height; ++h, full += row) {
    for (size_t w = 0; w < pooled.width; ++w) {
#pragma omp simd
      for (size_t c = 0; c < channels; ++c) {
        const float value = dy[c];
        const int32_t which = choice[c];
        full[c] = which == 0 ? value : 0;
        full[channels + c] = which == 1 ? value : 0;
        full[row + c] = which == 2 ? value : 0;
        full[row + channels + c] = which == 3 ? value : 0;
        dbias[c] += which == chose_none ? 0 : value;
      }
      full += 2 * channels;
      dy += channels;
      choice += channels;
    }
  }
}

}  // namespace sgang::engine::onednn
