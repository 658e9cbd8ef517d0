// A model for sgang's engine: the zoo's layers, and one of its own.

#include <sgang/model.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace {

using namespace sgang::engine;

// A ReLU whose slope below zero is learned.
class LeakyRelu final : public Layer {
 public:
  LeakyRelu(std::string name, size_t width) : name_(std::move(name)), width_(width) {}

  Unit unit() const override {
    return {{{.name = name_ + ".slope", .shape = {width_}, .mean = 0.25F}}};
  }
  size_t inputs() const override { return width_; }
  size_t outputs() const override { return width_; }

  void forward(const Batch& batch, std::span<const TensorView> tensors, const float* x,
               float* y) override {
    const float* const slope = tensors[0].value;
    for (size_t i = 0; i < batch.size() * width_; ++i)
      y[i] = x[i] > 0 ? x[i] : slope[i % width_] * x[i];
  }

  void backward(const Batch& batch, std::span<const TensorView> tensors, const float* x,
                const float* /*y*/, float* dy, float* dx) override {
    const auto [slope, dslope] = tensors[0];
    std::fill_n(dslope, width_, 0.0F);
    for (size_t i = 0; i < batch.size() * width_; ++i) {
      dslope[i % width_] += std::min(x[i], 0.0F) * dy[i];
      if (dx != nullptr) dx[i] = x[i] > 0 ? dy[i] : slope[i % width_] * dy[i];
    }
  }

 private:
  std::string name_;
  size_t width_;
};

std::unique_ptr<Model> make(Zoo& zoo) {
  if (!zoo.on_host()) throw std::runtime_error("LeakyRelu is not written for a GPU");
  size_t width = 256;
  if (const auto option = zoo.options().find("width"); option != zoo.options().end()) {
    width = std::strtoul(option->second.c_str(), nullptr, 10);
    if (width == 0) throw std::runtime_error("train.options.width must be a number above 0");
  }

  Layers layers;
  layers.push_back(zoo.dense("hidden", zoo.shape().size(), width, Activation::none));
  layers.push_back(zoo.layer_norm("norm", width));
  layers.push_back(std::make_unique<LeakyRelu>("activation", width));
  layers.push_back(zoo.dropout(width, 0.1F));
  layers.push_back(zoo.dense("output", width, zoo.classes(), Activation::none));
  return zoo.classifier(std::move(layers));
}

}  // namespace

SGANG_MODEL(make)
