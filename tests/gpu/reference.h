#pragma once

#include "cuda/api/convolution.h"
#include "engine/cpu/kernels.h"

namespace sgang::test {

// Products and convolutions straight from their definitions, with no library.
class Reference : public engine::HostKernels {
 public:
  void multiply(const cuda::Product& product) override {
    const auto& [m, n, k, a, b, c, precision, add, inner, outer] = product;
    for (size_t item = 0; item < inner * outer; ++item) {
      const auto at = [&](const cuda::Matrices& x, size_t row, size_t column) {
        return item % product.inner * x.inner_step + item / product.inner * x.outer_step +
               (x.transposed ? column * x.row_step + row : row * x.row_step + column);
      };
      for (size_t place = 0; place < m * n; ++place) {
        float& result = product.result()[at(c, place / n, place % n)];
        double sum = add ? result : 0;
        for (size_t i = 0; i < k; ++i) {
          sum += rounded(a.data[at(a, place / n, i)], precision) *
                 rounded(b.data[at(b, i, place % n)], precision);
        }
        result = static_cast<float>(sum);
      }
    }
  }

  std::unique_ptr<cuda::ConvPool> conv_pool(const cuda::ConvolutionShape& shape) override {
    return std::make_unique<Convolutions>(*this, shape);
  }

 private:
  static double rounded(float value, cuda::DataType type) {
    if (type == cuda::DataType::float16) return cuda::widen(cuda::narrow<cuda::Half>(value));
    if (type == cuda::DataType::bfloat16) return cuda::widen(cuda::narrow<cuda::BFloat16>(value));
    return value;
  }

  class Convolutions final : public cuda::PlainConvPool {
   public:
    using PlainConvPool::PlainConvPool;

   private:
    // Calls `term` with the places in the input, the filters and the output that meet.
    template <typename Term>
    void each_term(size_t images, const Term& term) const {
      const auto [height, width, channels, filters] = shape();
      const size_t pixels = (height - 2) * (width - 2);
      for (size_t out = 0; out < images * pixels * filters; ++out) {
        const size_t pixel = out / filters % pixels;
        const size_t corner =
            (out / filters / pixels * height + pixel / (width - 2)) * width + pixel % (width - 2);
        for (size_t tap = 0; tap < 9 * channels; ++tap) {
          term((corner + tap / channels / 3 * width) * channels + tap % (3 * channels),
               out % filters * 9 * channels + tap, out);
        }
      }
    }

    void convolve(size_t images, const float* x, const float* filters, float* y) override {
      std::fill_n(y, images * (shape().height - 2) * (shape().width - 2) * shape().filters, 0.0F);
      each_term(images, [&](size_t i, size_t f, size_t o) { y[o] += x[i] * filters[f]; });
    }
    void to_input(size_t images, const float* dy, const float* filters, float* dx) override {
      std::fill_n(dx, images * shape().height * shape().width * shape().channels, 0.0F);
      each_term(images, [&](size_t i, size_t f, size_t o) { dx[i] += dy[o] * filters[f]; });
    }
    void to_filters(size_t images, const float* x, const float* dy, float* dfilters) override {
      std::fill_n(dfilters, shape().filters * 9 * shape().channels, 0.0F);
      each_term(images, [&](size_t i, size_t f, size_t o) { dfilters[f] += x[i] * dy[o]; });
    }
  };
};

}  // namespace sgang::test
