#pragma once

// What BERT's layers compute between their products in mixed precision. Pointers to void are to
// 16-bit values. See packs.h.

#include "cuda/api/formulas.h"
#include "cuda/api/packs.h"

namespace sgang::cuda {

// Rounds several arrays of floats. A row is one pack, and the arrays' rows follow each other.
struct Round : ByPacks {
  struct Part {
    const float* from;
    void* to;
    size_t end;  // the row after its last
  };
  static constexpr size_t most_parts = 6;

  Part parts[most_parts];

  void add(const float* from, void* to, size_t count) {
    size_t free = 0;
    while (parts[free].end != 0) ++free;
    parts[free] = {from, to, rows += count / pack_size};
  }

  template <typename T>
  SGANG_ELEMENTWISE void run(size_t row, uint32_t /*column*/) const {
    size_t first = 0;
    for (const Part& part : parts) {
      if (row >= first && row < part.end) {
        const size_t at = (row - first) * pack_size;
        store<T>(part.to, at, load<float>(part.from, at));
      }
      first = part.end;
    }
  }
};

// y = GELU(x).
struct MixedGelu : ByPacks {
  const void* x;
  void* y;

  template <typename T>
  SGANG_ELEMENTWISE void run(size_t strip, uint32_t column) const {
    for (size_t row = strip * height; row < end_of(strip); ++row) {
      Pack pack = load<T>(x, row * width + column);
      for (float& value : pack.values) value = quick_gelu(value).value;
      store<T>(y, row * width + column, pack);
    }
  }
};

// Takes dy back through GELU in place, and sums it.
struct MixedGeluBackward : ByPacks {
  const void* x;
  void* dy;
  float* sums;

  template <typename T>
  SGANG_ELEMENTWISE void run(size_t strip, uint32_t column) const {
    Pack sum{};
    for (size_t row = strip * height; row < end_of(strip); ++row) {
      const Pack input = load<T>(x, row * width + column);
      Pack pack = load<T>(dy, row * width + column);
      for (uint32_t i = 0; i < pack_size; ++i) sum[i] += pack[i] *= quick_gelu(input[i]).slope;
      store<T>(dy, row * width + column, pack);
    }
    store<float>(sums, strip * width + column, sum);
  }
};

// 1 where dropout keeps a value, and 0 elsewhere. No strip has rows of two samples.
struct MarkKept : ByPacks {
  Dropout dropout;
  void* kept;

  template <typename T>
  SGANG_ELEMENTWISE void run(size_t strip, uint32_t column) const {
    const size_t first = strip * height;
    const uint32_t key = dropout.key_of(first / dropout.rows_in_sample);
    const auto place = static_cast<uint32_t>(first % dropout.rows_in_sample);
    for (uint32_t row = 0; row < height; ++row) {
      const Dropout::Row drop = dropout.in_place(key, place + row);
      Pack pack;
      for (uint32_t i = 0; i < pack_size; ++i) pack[i] = drop.keeps(column + i) ? 1 : 0;
      store<T>(kept, (first + row) * width + column, pack);
    }
  }
};

// Sums the gradients of the queries, keys and values, which lie side by side, each into a matrix of
// its own. First it zeroes those of the padding's keys and values, which attention need not write.
struct SumProjections : ByPacks {
  void* gradients;
  const int32_t* lengths;
  uint32_t sequence;
  float* sums;

  template <typename T>
  SGANG_ELEMENTWISE void run(size_t strip, uint32_t column) const {
    const uint32_t hidden = width / 3;
    Pack sum{};
    for (auto row = static_cast<uint32_t>(strip * height); row < end_of(strip); ++row) {
      const size_t at = size_t{row} * width + column;
      const Pack pack = load<T>(gradients, at);
      if (column >= hidden && row % sequence >= static_cast<uint32_t>(lengths[row / sequence])) {
        store<T>(gradients, at, {});
      } else {
        for (uint32_t i = 0; i < pack_size; ++i) sum[i] += pack[i];
      }
    }
    store<float>(sums, (column / hidden * strips() + strip) * hidden + column % hidden, sum);
  }
};

// y = LayerNorm(dropout(x) + residual). x becomes what was normalized, before the weight and bias.
struct MixedNormalize : ByStrips {
  void* x;
  const float* residual;
  Dropout dropout;
  const float* weight;
  const float* bias;
  float epsilon;
  float* gains;  // by row: one over the deviation
  float* y;
  void* rounded;  // a copy of y, or null

  template <typename T, typename Team>
  SGANG_ELEMENTWISE void run(const Team& team, size_t strip) const {
    const float share = 1 / static_cast<float>(width);
    auto z = team.hold();
    for (size_t row = strip * height; row < end_of(strip); ++row) {
      const size_t at = row * width;
      const Dropout::Row drop = dropout.in_row(row);
      const float mean = share * team.sum([&](uint32_t column) {
        const Pack own = load<T>(x, at + column);
        const Pack other = load<float>(residual, at + column);
        float total = 0;
        for (uint32_t i = 0; i < pack_size; ++i)
          total += z[column][i] = drop(column + i, own[i]) + other[i];
        return total;
      });
      const float variance = share * team.sum([&](uint32_t column) {
        float total = 0;
        for (float& value : z[column].values) {
          value -= mean;
          total += value * value;
        }
        return total;
      });
      const float gain = 1 / sqrtf(variance + epsilon);
      team.once([&] { gains[row] = gain; });
      team.each([&](uint32_t column) {
        const Pack weights = load<float>(weight, column);
        Pack out = load<float>(bias, column);
        for (uint32_t i = 0; i < pack_size; ++i) out[i] += (z[column][i] *= gain) * weights[i];
        store<T>(x, at + column, z[column]);
        store<float>(y, at + column, out);
        if (rounded != nullptr) store<T>(rounded, at + column, out);
      });
    }
  }
};

// `dresidual` may be dy. The sums are three matrices: the gradients of the weight and the bias, and
// the sum of dx.
struct MixedNormalizeBackward : ByStrips {
  const float* dy;
  const void* normal;
  const float* gains;
  const float* weight;
  Dropout dropout;
  float* dresidual;
  void* dx;
  float* sums;

  template <typename T, typename Team>
  SGANG_ELEMENTWISE void run(const Team& team, size_t strip) const {
    const float share = 1 / static_cast<float>(width);
    auto z = team.hold();
    auto d = team.hold();
    auto of_weight = team.hold();
    auto of_bias = team.hold();
    auto of_x = team.hold();
    for (size_t row = strip * height; row < end_of(strip); ++row) {
      const size_t at = row * width;
      const Dropout::Row drop = dropout.in_row(row);
      const float gain = gains[row];
      const Pair totals = team.sum([&](uint32_t column) {
        const Pack weights = load<float>(weight, column);
        z[column] = load<T>(normal, at + column);
        d[column] = load<float>(dy, at + column);
        Pair total{};
        for (uint32_t i = 0; i < pack_size; ++i) {
          of_weight[column][i] += d[column][i] * z[column][i];
          of_bias[column][i] += d[column][i];
          total.first += d[column][i] *= weights[i];
          total.second += d[column][i] * z[column][i];
        }
        return total;
      });
      team.each([&](uint32_t column) {
        Pack& out = d[column];
        for (uint32_t i = 0; i < pack_size; ++i)
          out[i] = gain * (out[i] - share * (totals.first + z[column][i] * totals.second));
        store<float>(dresidual, at + column, out);
        for (uint32_t i = 0; i < pack_size; ++i)
          of_x[column][i] += out[i] = drop(column + i, out[i]);
        store<T>(dx, at + column, out);
      });
    }
    team.each([&](uint32_t column) {
      store<float>(sums, strip * width + column, of_weight[column]);
      store<float>(sums, (strips() + strip) * width + column, of_bias[column]);
      store<float>(sums, (2 * strips() + strip) * width + column, of_x[column]);
    });
  }
};

// As CrossEntropy, of logits + bias. The rows have `classes` values and then padding, whose
// gradient is zero. They may be longer than the team is wide.
struct MixedCrossEntropy : ByStrips {
  uint32_t classes, padded;
  const float* logits;
  const float* bias;
  const int32_t* labels;
  const float* weights;
  float scale;
  void* dlogits;
  float* results;

  // Below any score, and finite so that differences of it are.
  static constexpr float nothing = -1e30F;

  SGANG_ELEMENTWISE Pack scores(size_t row, uint32_t at) const {
    Pack pack = load<float>(logits, row * padded + at);
    if (at + pack_size <= classes) {
      const Pack biases = load<float>(bias, at);
      for (uint32_t i = 0; i < pack_size; ++i) pack[i] += biases[i];
    } else {
      for (uint32_t i = 0; i < pack_size; ++i)
        pack[i] = at + i < classes ? pack[i] + bias[at + i] : nothing;
    }
    return pack;
  }

  // A strip is one row.
  template <typename T, typename Team>
  SGANG_ELEMENTWISE void run(const Team& team, size_t row) const {
    const auto label = static_cast<uint32_t>(labels[row]);
    const float own = logits[row * padded + label] + bias[label];
    // In one pass, each member's greatest score and its sum of exponentials relative to that.
    auto found = team.hold();
    const float rival = team.largest([&](uint32_t column) {
      float other = nothing;
      float top = own;
      float total = 0;
      for (uint32_t at = column; at < padded; at += width) {
        const Pack pack = scores(row, at);
        for (uint32_t i = 0; i < pack_size; ++i)
          other = at + i == label ? other : fmaxf(other, pack[i]);
        total *= quick_exponential(top - fmaxf(top, other));
        top = fmaxf(top, other);
        for (const float score : pack.values) total += quick_exponential(score - top);
      }
      found[column] = {{top, total}};
      return other;
    });
    const float top = fmaxf(rival, own);
    const float total = team.sum([&](uint32_t column) {
      return found[column][1] * quick_exponential(found[column][0] - top);
    });
    const float factor = scale * weights[row];
    const float share = factor / total;
    team.each([&](uint32_t column) {
      for (uint32_t at = column; at < padded; at += width) {
        Pack pack = scores(row, at);
        for (uint32_t i = 0; i < pack_size; ++i)
          pack[i] = quick_exponential(pack[i] - top) * share - (at + i == label ? factor : 0);
        store<T>(dlogits, row * padded + at, pack);
      }
    });
    team.once([&] {
      results[2 * row] = weights[row] * (logf(total) + (top - own));
      results[2 * row + 1] = own > rival ? weights[row] : 0;
    });
  }
};

// Sums the first `used` columns. The rows of the sums have no padding.
struct SumPadded : ByPacks {
  const void* x;
  uint32_t used;
  float* sums;

  template <typename T>
  SGANG_ELEMENTWISE void run(size_t strip, uint32_t column) const {
    Pack sum{};
    for (size_t row = strip * height; row < end_of(strip); ++row) {
      const Pack pack = load<T>(x, row * width + column);
      for (uint32_t i = 0; i < pack_size; ++i) sum[i] += pack[i];
    }
    for (uint32_t i = 0; i < pack_size; ++i) {
      if (column + i < used) sums[strip * used + column + i] = sum[i];
    }
  }
};

}  // namespace sgang::cuda
