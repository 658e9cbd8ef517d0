#pragma once

#include "cuda/api/compute.h"

namespace sgang::cuda {

// A ConvPool from our kernels and three plain convolutions, whose filters are
// [filter][3][3][channel].
class PlainConvPool : public ConvPool {
 public:
  PlainConvPool(Compute& compute, const ConvolutionShape& shape);

  void forward(size_t images, const float* weights, const float* bias, const float* x,
               float* y) final;
  void backward(size_t images, const float* weights, const float* x, const float* dy,
                float* dweights, float* dbias, float* dx) final;

 protected:
  const ConvolutionShape& shape() const { return shape_; }
  virtual void convolve(size_t images, const float* x, const float* filters, float* y) = 0;
  virtual void to_input(size_t images, const float* dy, const float* filters, float* dx) = 0;
  virtual void to_filters(size_t images, const float* x, const float* dy, float* dfilters) = 0;

 private:
  size_t pooled_width() const { return shape_.width / 2 - 1; }
  size_t pooled_pixels(size_t images) const {
    return images * (shape_.height / 2 - 1) * pooled_width();
  }
  void rearrange(const float* from, const Array<int32_t>& places, float* to);

  Compute& compute_;
  ConvolutionShape shape_;
  Array<int32_t> channels_last_{compute_};
  Array<int32_t> channels_first_{compute_};
  Array<float> filters_{compute_};
  Array<float> full_{compute_};
  Array<int32_t> choice_{compute_};
};

// The places, for Permute, that transpose a matrix.
std::vector<int32_t> transposition(size_t rows, size_t columns);

}  // namespace sgang::cuda
