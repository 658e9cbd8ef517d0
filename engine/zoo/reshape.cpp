// The layers that move values and learn nothing.

#include <algorithm>

#include "engine/zoo/kernels.h"

namespace sgang::engine::zoo {
namespace {

class Crop final : public Layer {
 public:
  Crop(ImageShape input, ImageShape output) : input_(input), output_(output) {}

  Unit unit() const override { return {}; }
  size_t outputs() const override { return output_.size(); }

  void forward(size_t samples, std::span<const TensorView> /*tensors*/, const float* x,
               float* y) override {
    for (size_t row = 0; row < samples * output_.height; ++row) {
      std::copy_n(x + source_of(row), kept(), y + row * kept());
    }
  }

  void backward(size_t samples, std::span<const TensorView> /*tensors*/, const float* /*x*/,
                const float* /*y*/, float* dy, float* dx) override {
    std::fill_n(dx, samples * input_.size(), 0.0F);
    for (size_t row = 0; row < samples * output_.height; ++row) {
      std::copy_n(dy + row * kept(), kept(), dx + source_of(row));
    }
  }

 private:
  size_t kept() const { return output_.width * output_.channels; }
  size_t source_of(size_t row) const {
    return row / output_.height * input_.size() +
           row % output_.height * input_.width * input_.channels;
  }

  ImageShape input_;
  ImageShape output_;
};

class Flatten final : public Layer {
 public:
  explicit Flatten(ImageShape input)
      : pixels_(input.height * input.width), channels_(input.channels) {}

  Unit unit() const override { return {}; }
  size_t outputs() const override { return pixels_ * channels_; }

  void forward(size_t samples, std::span<const TensorView> /*tensors*/, const float* x,
               float* y) override {
    for (size_t at = 0; at < samples * outputs(); at += outputs()) {
      transpose(x + at, pixels_, channels_, y + at);
    }
  }

  void backward(size_t samples, std::span<const TensorView> /*tensors*/, const float* /*x*/,
                const float* /*y*/, float* dy, float* dx) override {
    for (size_t at = 0; at < samples * outputs(); at += outputs()) {
      transpose(dy + at, channels_, pixels_, dx + at);
    }
  }

 private:
  size_t pixels_;
  size_t channels_;
};

}  // namespace

std::unique_ptr<Layer> crop(ImageShape input, size_t height, size_t width) {
  return std::make_unique<Crop>(input, ImageShape{height, width, input.channels});
}

std::unique_ptr<Layer> flatten(ImageShape input) { return std::make_unique<Flatten>(input); }

}  // namespace sgang::engine::zoo
