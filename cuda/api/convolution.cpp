#include "cuda/api/convolution.h"

namespace sgang::cuda {

std::vector<int32_t> transposition(size_t rows, size_t columns) {
  std::vector<int32_t> places(rows * columns);
  for (size_t i = 0; i < places.size(); ++i) {
    places[i] = static_cast<int32_t>(i % rows * columns + i / rows);
  }
  return places;
}

PlainConvPool::PlainConvPool(Compute& compute, const ConvolutionShape& shape)
    : compute_(compute), shape_(shape) {
  channels_last_.upload(transposition(shape.channels, 9));
  channels_first_.upload(transposition(9, shape.channels));
  filters_.reserve(shape.filters * 9 * shape.channels);
}

void PlainConvPool::rearrange(const float* from, const Array<int32_t>& places, float* to) {
  const auto width = static_cast<uint32_t>(places.size());
  compute_.run(Permute{{shape_.filters, width}, from, width, places.data(), to});
}

void PlainConvPool::forward(size_t images, const float* weights, const float* bias, const float* x,
                            float* y) {
  const size_t outputs = pooled_pixels(images) * shape_.filters;
  rearrange(weights, channels_last_, filters_.data());
  convolve(images, x, filters_.data(), full_.reserve(4 * outputs));
  compute_.run(Pool{{pooled_pixels(images), static_cast<uint32_t>(shape_.filters)},
                    full_.data(),
                    pooled_width(),
                    bias,
                    y,
                    choice_.reserve(outputs)});
}

void PlainConvPool::backward(size_t images, const float* /*weights*/, const float* x,
                             const float* dy, float* dweights, float* dbias, float* dx) {
  compute_.run(Unpool{{pooled_pixels(images), static_cast<uint32_t>(shape_.filters), dbias},
                      dy,
                      choice_.data(),
                      pooled_width(),
                      full_.data()});
  if (dx != nullptr) to_input(images, full_.data(), filters_.data(), dx);
  to_filters(images, x, full_.data(), filters_.data());
  rearrange(filters_.data(), channels_first_, dweights);
}

}  // namespace sgang::cuda
