#pragma once

// The kernels that move values about. See team.h.

#include "cuda/api/team.h"

namespace sgang::cuda {

struct Zero : Flat {
  float* out;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    float* const to = out + row * width;
    team.each(length(row), [&](size_t i) { to[i] = 0; });
  }
};

// into += scale * from.
struct Add : Flat {
  float* into;
  const float* from;
  float scale = 1;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const size_t at = row * width;
    team.each(length(row), [&](size_t i) { into[at + i] += scale * from[at + i]; });
  }
};

// y[r][i] = x[r][places[i]], or 0 where the place is negative.
struct Permute : ByRows {
  const float* x;
  size_t x_width;
  const int32_t* places;
  float* y;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const float* const from = x + row * x_width;
    float* const to = y + row * width;
    team.each(width, [&](size_t i) {
      const float value = from[places[i] < 0 ? 0 : places[i]];
      to[i] = places[i] < 0 ? 0 : value;
    });
  }
};

// y[r] = x[sources[r]], or zeros where the source is negative.
struct Gather : ByRows {
  const float* x;
  const int32_t* sources;
  float* y;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    float* const to = y + row * width;
    if (sources[row] < 0) return team.each(width, [&](size_t i) { to[i] = 0; });
    const float* const from = x + static_cast<size_t>(sources[row]) * width;
    team.each(width, [&](size_t i) { to[i] = from[i]; });
  }
};

// y[targets[r]] += x[sources[k]] for k from starts[r] to starts[r + 1]. No two targets are the
// same, so it needs no atomic addition, whose order would vary.
struct Scatter : ByRows {
  const float* x;
  const int32_t* targets;
  const int32_t* starts;
  const int32_t* sources;
  float* y;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    float* const to = y + static_cast<size_t>(targets[row]) * width;
    int32_t k = starts[row];
    // [MASK] has thousands of rows, and a GPU's thread would wait for each in turn.
    for (constexpr int32_t at_once = 16; k + at_once <= starts[row + 1]; k += at_once) {
      team.each(width, [&](size_t i) {
        float sum = to[i];
        for (int32_t j = 0; j < at_once; ++j)
          sum += x[static_cast<size_t>(sources[k + j]) * width + i];
        to[i] = sum;
      });
    }
    for (; k < starts[row + 1]; ++k) {
      const float* const from = x + static_cast<size_t>(sources[k]) * width;
      team.each(width, [&](size_t i) { to[i] += from[i]; });
    }
  }
};

// Rounds matrices to 16 bits and lays them end to end. `outer` groups of `inner` matrices have
// `height` rows each.
struct Narrow : ByRows {
  const float* x;
  size_t height, inner;
  size_t row_step, inner_step, outer_step;
  DataType type;
  bool widened;  // the results are stored as floats
  void* y;
  size_t y_step;

  template <typename T, typename Team>
  SGANG_ELEMENTWISE void to(const Team& team, const float* from, size_t at) const {
    if (widened) {
      float* const out = static_cast<float*>(y) + at;
      team.each(width, [&](size_t i) { out[i] = widen(narrow<T>(from[i])); });
    } else {
      T* const out = static_cast<T*>(y) + at;
      team.each(width, [&](size_t i) { out[i] = narrow<T>(from[i]); });
    }
  }

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const size_t matrix = row / height;
    const float* const from =
        x + row % height * row_step + matrix % inner * inner_step + matrix / inner * outer_step;
    if (type == DataType::float16) return to<Half>(team, from, row * y_step);
    to<BFloat16>(team, from, row * y_step);
  }
};

struct SumColumns : ByColumns {
  const float* x;

  SGANG_ELEMENTWISE float term(size_t row, size_t column) const { return x[row * width + column]; }
};

struct SumProducts : ByColumns {
  const float* x;
  const float* y;

  SGANG_ELEMENTWISE float term(size_t row, size_t column) const {
    return x[row * width + column] * y[row * width + column];
  }
};

}  // namespace sgang::cuda
