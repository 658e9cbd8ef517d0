#pragma once

#include <memory>
#include <string>

#include "engine/model/model.h"

namespace sgang::engine::zoo {

// One unit of a Sequential model. Activations are sample after sample.
class Layer {
 public:
  virtual ~Layer() = default;
  virtual Unit unit() const = 0;
  // Floats that it gives for each sample.
  virtual size_t outputs() const = 0;

  virtual void forward(size_t samples, std::span<const TensorView> tensors, const float* x,
                       float* y) = 0;
  // Follows forward() on the same samples. It may overwrite dy. The first layer gets no dx.
  virtual void backward(size_t samples, std::span<const TensorView> tensors, const float* x,
                        const float* y, float* dy, float* dx) = 0;
};

enum class Activation : uint8_t { none, relu };

// Channels vary fastest.
struct ImageShape {
  size_t height = 0;
  size_t width = 0;
  size_t channels = 0;

  size_t size() const { return height * width * channels; }
};

// A weight and a bias named, shaped and initialized as PyTorch's Linear and Conv2d have them.
Unit weight_and_bias(const std::string& name, const std::vector<uint64_t>& weight_shape);

std::unique_ptr<Layer> dense(std::string name, size_t inputs, size_t outputs,
                             Activation activation);
// A 3x3 convolution without padding, ReLU, and 2x2 max pooling. Height and width must be even.
std::unique_ptr<Layer> conv_pool(std::string name, ImageShape input, size_t channels);
// Keeps the top left corner.
std::unique_ptr<Layer> crop(ImageShape input, size_t height, size_t width);
// Puts channels first, the order in which PyTorch flattens.
std::unique_ptr<Layer> flatten(ImageShape input);

// The layers in turn, scored by softmax and cross-entropy.
std::unique_ptr<Model> sequential(std::vector<std::unique_ptr<Layer>> layers);

}  // namespace sgang::engine::zoo
