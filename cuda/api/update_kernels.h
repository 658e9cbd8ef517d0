#pragma once

// The optimizers, each one pass over memory that also takes the loss scale and clipping out of the
// gradient. They follow PyTorch's definitions. See team.h.

#include <cmath>

#include "cuda/api/team.h"

namespace sgang::cuda {

struct Sgd : Flat {
  const float* gradients;
  float* weights;
  float* velocities;  // null without momentum
  float gradient_scale, lr, momentum, weight_decay;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const size_t at = row * width;
    const auto slope = [&](size_t i) {
      return gradient_scale * gradients[i] + weight_decay * weights[i];
    };
    if (velocities == nullptr) {
      return team.each(length(row), [&](size_t i) { weights[at + i] -= lr * slope(at + i); });
    }
    team.each(length(row), [&](size_t i) {
      const float velocity = momentum * velocities[at + i] + slope(at + i);
      velocities[at + i] = velocity;
      weights[at + i] -= lr * velocity;
    });
  }
};

// Both bias corrections are folded into `step_size` and `eps`, which leaves one root and one
// division a weight.
struct Adam : Flat {
  const float* gradients;
  float* weights;
  float* means;
  float* squares;
  float gradient_scale, step_size, one_minus_beta1, one_minus_beta2, eps, weight_decay;
  float shrink;  // AdamW's decay: what the weight is multiplied by first

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    team.each(length(row), [&](size_t place) {
      const size_t i = row * width + place;
      const float gradient = gradient_scale * gradients[i] + weight_decay * weights[i];
      const float mean = means[i] + one_minus_beta1 * (gradient - means[i]);
      const float square = squares[i] + one_minus_beta2 * (gradient * gradient - squares[i]);
      means[i] = mean;
      squares[i] = square;
      weights[i] = shrink * weights[i] - step_size * mean / (sqrtf(square) + eps);
    });
  }
};

// The bits of each row's largest magnitude. They are in the order of the numbers, with infinity and
// NaN above all.
struct Largest : Flat {
  const float* x;
  int64_t* results;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const int32_t bits = team.largest(
        length(row), [&](size_t i) { return same_bits<int32_t>(x[row * width + i]) & INT32_MAX; });
    team.once([&] { results[row] = bits; });
  }
};

// Each row's sum of (scale * x)^2, which are at most 1, in fixed point: in units of 2^-24, and what
// is left over in units of 2^-48. Sums of integers are the same however the values are shared out.
struct Squares : Flat {
  static constexpr float unit = 16777216;

  const float* x;
  float scale;
  int64_t* results;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const auto units = [&](size_t i) {
      const float value = scale * x[row * width + i];
      return value * value * unit;
    };
    const auto whole = [](float value) { return static_cast<int32_t>(value); };
    const int64_t high = team.sum(length(row), [&](size_t i) { return int64_t{whole(units(i))}; });
    const int64_t low = team.sum(length(row), [&](size_t i) {
      return int64_t{whole((units(i) - static_cast<float>(whole(units(i)))) * unit)};
    });
    team.once([&] {
      results[2 * row] = high;
      results[2 * row + 1] = low;
    });
  }
};

}  // namespace sgang::cuda
