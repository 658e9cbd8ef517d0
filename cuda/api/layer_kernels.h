#pragma once

// What the layers compute between their products. See team.h.

#include "cuda/api/formulas.h"
#include "cuda/api/team.h"

namespace sgang::cuda {

// y += bias, and then with `rectify` ReLU, or with `slopes` GELU, whose slopes go there.
struct Activate : ByRows {
  float* y;
  const float* bias;
  bool rectify;
  float* slopes;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    float* const out = y + row * width;
    if (slopes != nullptr) {
      return team.each(width, [&](size_t i) {
        const Sloped result = gelu(out[i] + bias[i]);
        out[i] = result.value;
        slopes[row * width + i] = result.slope;
      });
    }
    const float least = rectify ? 0 : -INFINITY;
    team.each(width, [&](size_t i) {
      const float value = out[i] + bias[i];
      out[i] = value < least ? least : value;
    });
  }
};

// These two take dy back through the activation in place. The sums are the bias's gradient.
struct ReluBackward : ByColumns {
  const float* y;
  float* dy;

  SGANG_ELEMENTWISE float term(size_t row, size_t column) const {
    const size_t at = row * width + column;
    const float incoming = dy[at];
    return dy[at] = y[at] > 0 ? incoming : 0;
  }
};

struct GeluBackward : ByColumns {
  const float* slopes;
  float* dy;

  SGANG_ELEMENTWISE float term(size_t row, size_t column) const {
    return dy[row * width + column] *= slopes[row * width + column];
  }
};

// Its own backward pass. It may be in place.
struct Drop : ByRows {
  const float* x;
  Dropout dropout;
  float* y;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const Dropout::Row drop = dropout.in_row(row);
    const size_t at = row * width;
    team.each(width, [&](size_t i) { y[at + i] = drop(i, x[at + i]); });
  }
};

// y = LayerNorm(x), or with a residual, LayerNorm(dropout(x) + residual). `normal` may be x.
struct Normalize : ByRows {
  const float* x;
  const float* residual;
  Dropout dropout;
  const float* weight;
  const float* bias;
  float epsilon;
  float* normal;  // before the weight and the bias
  float* gains;   // by row: one over the deviation
  float* y;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const size_t at = row * width;
    const Dropout::Row drop = dropout.in_row(row);
    float* const z = normal + at;
    const float total = residual == nullptr
                            ? team.sum(width, [&](size_t i) { return z[i] = x[at + i]; })
                            : team.sum(width, [&](size_t i) {
                                return z[i] = drop(i, x[at + i]) + residual[at + i];
                              });
    const float mean = total / static_cast<float>(width);
    const float squares = team.sum(width, [&](size_t i) { return (z[i] - mean) * (z[i] - mean); });
    const float gain = 1 / sqrtf(squares / static_cast<float>(width) + epsilon);
    team.once([&] { gains[row] = gain; });
    team.each(width, [&](size_t i) {
      z[i] = (z[i] - mean) * gain;
      y[at + i] = z[i] * weight[i] + bias[i];
    });
  }
};

// dx is the gradient of what was normalized, and may be dy.
struct NormalizeBackward : ByRows {
  const float* dy;
  const float* normal;
  const float* gains;
  const float* weight;
  float* dx;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const size_t at = row * width;
    const float share = 1 / static_cast<float>(width);
    const auto weighted = [&](size_t i) { return dy[at + i] * weight[i]; };
    const float mean = share * team.sum(width, weighted);
    const float along =
        share * team.sum(width, [&](size_t i) { return weighted(i) * normal[at + i]; });
    const float gain = gains[row];
    team.each(width,
              [&](size_t i) { dx[at + i] = gain * (weighted(i) - mean - normal[at + i] * along); });
  }
};

// `scores` become softmax(scale * scores) over each sample's first lengths[sample] places, negated
// where they are dropped. `kept` gets them as dropout leaves them.
struct Attend : ByRows {
  float* scores;
  float scale;
  const int32_t* lengths;
  Dropout dropout;
  float* kept;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    float* const p = scores + row * width;
    const auto length = static_cast<uint32_t>(lengths[row / dropout.rows_in_sample]);
    const float top = team.largest(length, [&](size_t i) { return p[i]; });
    const float share =
        1 / team.sum(length, [&](size_t i) { return p[i] = exponential((p[i] - top) * scale); });
    const Dropout::Row drop = dropout.in_row(row);
    team.each(width, [&](size_t i) {
      const float scaled = p[i] * share;
      const float value = static_cast<uint32_t>(i) < length ? scaled : 0;
      const bool keeps = drop.keeps(i);
      p[i] = keeps ? value : -value;
      kept[row * width + i] = keeps ? value * drop.gain : 0;
    });
  }
};

// `gradient` goes from that of `kept` to that of the scores, and `scores` become `kept` again.
struct AttendBackward : ByRows {
  float* scores;
  float scale;
  float gain;  // of what dropout keeps
  float* gradient;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    float* const p = scores + row * width;
    float* const d = gradient + row * width;
    const auto kept = [&](size_t i) { return (p[i] > 0 ? p[i] : 0) * gain; };
    const float mean = team.sum(width, [&](size_t i) { return kept(i) * d[i]; });
    team.each(width, [&](size_t i) {
      const float value = kept(i);
      d[i] = scale * (value * d[i] - fabsf(p[i]) * mean);
      p[i] = value;
    });
  }
};

// y[r] = words[tokens[r]] + positions[r % sequence] + kind.
struct Embed : ByRows {
  const int32_t* tokens;
  size_t sequence;
  const float* words;
  const float* positions;
  const float* kind;
  float* y;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const float* const word = words + static_cast<size_t>(tokens[row]) * width;
    const float* const position = positions + row % sequence * width;
    team.each(width, [&](size_t i) { y[row * width + i] = word[i] + kind[i] + position[i]; });
  }
};

// Softmax and cross-entropy. A row counts weights[row] times. `dlogits`, which may be the logits,
// gets the gradient of `scale` times the summed loss.
struct CrossEntropy : ByRows {
  const float* logits;
  const int32_t* labels;
  const float* weights;
  float scale;
  float* dlogits;
  float* results;  // by row: the loss, and whether the label alone had the highest score

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const float* const x = logits + row * width;
    float* const d = dlogits + row * width;
    const auto label = static_cast<uint32_t>(labels[row]);
    const float own = x[label];
    const float rival = team.largest(width, [&](size_t i) {
      const float value = x[i];
      return static_cast<uint32_t>(i) == label ? -INFINITY : value;
    });
    const float top = rival > own ? rival : own;
    const float total = team.sum(width, [&](size_t i) { return d[i] = exponential(x[i] - top); });
    const float factor = scale * weights[row];
    const float share = factor / total;
    team.each(width, [&](size_t i) {
      d[i] = d[i] * share - (static_cast<uint32_t>(i) == label ? factor : 0);
    });
    team.once([&] {
      results[2 * row] = weights[row] * (logf(total) + (top - own));
      results[2 * row + 1] = own > rival ? weights[row] : 0;
    });
  }
};

inline constexpr int32_t chose_none = 4;

// Bias, ReLU and 2x2 max pooling. A row is one pooled pixel's channels. `choice` records which of
// the four was taken, or that ReLU let none through.
struct Pool : ByRows {
  const float* full;
  size_t pooled_width;
  const float* bias;
  float* y;
  int32_t* choice;

  template <typename Team>
  SGANG_ELEMENTWISE void operator()(const Team& team, size_t row) const {
    const float* const upper = full + 2 * (row + row / pooled_width * pooled_width) * width;
    const float* const lower = upper + 2 * pooled_width * width;
    team.each(width, [&](size_t i) {
      const float a = upper[i];
      const float b = upper[width + i];
      const float c = lower[i];
      const float d = lower[width + i];
      const float top = b > a ? b : a;
      const float bottom = d > c ? d : c;
      const int32_t which = bottom > top ? (d > c ? 3 : 2) : (b > a ? 1 : 0);
      const float value = (bottom > top ? bottom : top) + bias[i];
      y[row * width + i] = value < 0 ? 0 : value;
      choice[row * width + i] = value > 0 ? which : chose_none;
    });
  }
};

// Spreads dy back to the places chosen, with zeros elsewhere. The sums are the bias's gradient.
struct Unpool : ByColumns {
  const float* dy;
  const int32_t* choice;
  size_t pooled_width;
  float* full;

  SGANG_ELEMENTWISE float term(size_t row, size_t column) const {
    float* const upper = full + 2 * (row + row / pooled_width * pooled_width) * width + column;
    float* const lower = upper + 2 * pooled_width * width;
    const float value = dy[row * width + column];
    const int32_t which = choice[row * width + column];
    upper[0] = which == 0 ? value : 0;
    upper[width] = which == 1 ? value : 0;
    lower[0] = which == 2 ? value : 0;
    lower[width] = which == 3 ? value : 0;
    return which == chose_none ? 0 : value;
  }
};

}  // namespace sgang::cuda
