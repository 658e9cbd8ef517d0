#pragma once

#include <cmath>

#include "cuda/api/mixed.h"

namespace sgang::test {

// Mixed precision on the host: the kernels' own source, and products and attention straight from
// their definitions.
class MixedReference : public cuda::MixedCompute {
 public:
  void run(const cuda::MixedKernel& kernel, cuda::DataType type) override {
    std::visit(
        [&](const auto& each) {
          type == cuda::DataType::float16 ? run_as<cuda::Half>(each) : run_as<cuda::BFloat16>(each);
        },
        kernel);
  }

  void multiply(const cuda::TypedProduct& product) override {
    const auto& [m, n, k, a, b, c, operands, result, bias, add, batch] = product;
    for (size_t item = 0; item < batch; ++item) {
      const Matrix left = read(a, operands, item, m, k);
      Matrix sums = times(left, read(b, operands, item, k, n));
      const Matrix start = add ? read(c, result, item, m, n) : Matrix();
      for (size_t row = 0; row < m; ++row) {
        for (size_t i = 0; i < n; ++i)
          sums[row][i] += (add ? start[row][i] : 0) + (bias != nullptr ? get(bias, result, i) : 0);
      }
      write(c, result, item, sums);
    }
  }

  bool can_attend(const cuda::AttentionShape& /*shape*/, bool /*drops*/) override { return true; }

  void attend(const cuda::FusedAttention& attention) override {
    each_head(attention, [&](const Head& head) {
      write(head.place(attention.context, 1), attention.shape.type, 0,
            times(head.dropped(head.softmax()), head.projection(2)));
    });
  }

  void attend_backward(const cuda::FusedAttention& attention, const void* dcontext,
                       void* dprojections) override {
    each_head(attention, [&](const Head& head) {
      const auto [type, heads, sequence, depth] = attention.shape;
      const Matrix p = head.softmax();
      const Matrix dy = read(head.place(dcontext, 1), type, 0, sequence, depth);
      Matrix d = head.dropped(times(dy, transposed(head.projection(2))));
      for (size_t row = 0; row < sequence; ++row) {
        double mean = 0;
        for (size_t i = 0; i < head.length(); ++i) mean += p[row][i] * d[row][i];
        for (size_t i = 0; i < head.length(); ++i)
          d[row][i] = p[row][i] * (d[row][i] - mean) / std::sqrt(depth);
      }
      write(head.place(dprojections, 3, 0), type, 0, times(d, head.projection(1)));
      write(head.place(dprojections, 3, 1), type, 0, times(transposed(d), head.projection(0)));
      write(head.place(dprojections, 3, 2), type, 0, times(transposed(head.dropped(p)), dy));
    });
  }

 private:
  using Matrix = std::vector<std::vector<double>>;

  struct Team {
    struct Held {
      std::vector<cuda::Pack> packs;
      cuda::Pack& operator[](uint32_t column) { return packs[column / cuda::pack_size]; }
    };

    uint32_t width;

    void each(const auto& work) const {
      for (uint32_t column = 0; column < width; column += cuda::pack_size) work(column);
    }
    auto sum(const auto& term) const {
      decltype(term(0)) total{};
      each([&](uint32_t column) { total = total + term(column); });
      return total;
    }
    float largest(const auto& term) const {
      float top = -INFINITY;
      each([&](uint32_t column) { top = std::max(top, term(column)); });
      return top;
    }
    void once(const auto& work) const { work(); }
    Held hold() const { return {std::vector<cuda::Pack>(width / cuda::pack_size)}; }
  };

  template <typename T, typename Kernel>
  static void run_as(const Kernel& kernel) {
    const Team team{kernel.width};
    for (size_t strip = 0; strip < kernel.strips(); ++strip) {
      if constexpr (std::is_base_of_v<cuda::ByStrips, Kernel>) {
        kernel.template run<T>(team, strip);
      } else {
        team.each([&](uint32_t column) { kernel.template run<T>(strip, column); });
      }
    }
  }

  // One sample's. The padding's keys and values are left out of its matrices.
  struct Head {
    const cuda::FusedAttention& all;
    size_t sample, number;

    size_t length() const { return all.lengths[sample]; }
    cuda::Operand place(const void* data, size_t side_by_side, size_t part = 0) const {
      const size_t row = side_by_side * all.shape.hidden();
      return {static_cast<const uint16_t*>(data) + sample * all.shape.sequence * row +
                  part * all.shape.hidden() + number * all.shape.depth,
              row};
    }
    Matrix projection(size_t part) const {
      return read(place(all.projections, 3, part), all.shape.type, 0,
                  part == 0 ? all.shape.sequence : length(), all.shape.depth);
    }
    Matrix softmax() const {
      Matrix scores = times(projection(0), transposed(projection(1)));
      for (std::vector<double>& row : scores) {
        double total = 0;
        for (double& score : row) total += score = std::exp(score / std::sqrt(all.shape.depth));
        for (double& score : row) score /= total;
      }
      return scores;
    }
    Matrix dropped(Matrix scores) const {
      const size_t first = (sample * all.shape.heads + number) * all.shape.sequence;
      for (size_t row = 0; all.kept != nullptr && row < scores.size(); ++row) {
        for (size_t i = 0; i < length(); ++i)
          scores[row][i] *=
              all.gain * get(all.kept, all.shape.type, (first + row) * all.shape.padded() + i);
      }
      return scores;
    }
  };

  template <typename Work>
  static void each_head(const cuda::FusedAttention& attention, const Work& work) {
    for (size_t i = 0; i < attention.samples * attention.shape.heads; ++i)
      work(Head{attention, i / attention.shape.heads, i % attention.shape.heads});
  }

  static double get(const void* data, cuda::DataType type, size_t at) {
    return cuda::with_type(type, [&]<typename T>(T) {
      return static_cast<double>(cuda::widen(static_cast<const T*>(data)[at]));
    });
  }
  static size_t index_of(const cuda::Operand& x, size_t item, size_t row, size_t column) {
    return item * x.batch_step +
           (x.transposed ? column * x.row_step + row : row * x.row_step + column);
  }
  static Matrix read(const cuda::Operand& x, cuda::DataType type, size_t item, size_t rows,
                     size_t columns) {
    Matrix values(rows, std::vector<double>(columns));
    for (size_t row = 0; row < rows; ++row) {
      for (size_t i = 0; i < columns; ++i)
        values[row][i] = get(x.data, type, index_of(x, item, row, i));
    }
    return values;
  }
  static void write(const cuda::Operand& x, cuda::DataType type, size_t item,
                    const Matrix& values) {
    cuda::with_type(type, [&]<typename T>(T) {
      T* const data = static_cast<T*>(const_cast<void*>(x.data));
      for (size_t row = 0; row < values.size(); ++row) {
        for (size_t i = 0; i < values[row].size(); ++i)
          data[index_of(x, item, row, i)] = cuda::narrow<T>(values[row][i]);
      }
    });
  }
  static Matrix transposed(const Matrix& x) {
    Matrix result(x[0].size());
    for (const std::vector<double>& row : x) {
      for (size_t i = 0; i < row.size(); ++i) result[i].push_back(row[i]);
    }
    return result;
  }
  static Matrix times(const Matrix& a, const Matrix& b) {
    Matrix result(a.size(), std::vector<double>(b[0].size()));
    for (size_t row = 0; row < a.size(); ++row) {
      for (size_t k = 0; k < b.size(); ++k) {
        for (size_t i = 0; i < b[k].size(); ++i) result[row][i] += a[row][k] * b[k][i];
      }
    }
    return result;
  }
};

}  // namespace sgang::test
