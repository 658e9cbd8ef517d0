#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/memory.h"
#include "engine/zoo/kernels.h"
#include "engine/zoo/layer.h"

namespace sgang::engine::zoo {
namespace {

class Sequential final : public Model {
 public:
  explicit Sequential(std::vector<std::unique_ptr<Layer>> layers)
      : layers_(std::move(layers)), activations_(layers_.size()) {
    while (layers_[first_trained_]->unit().tensors.empty()) ++first_trained_;
  }

  std::vector<Unit> units() const override {
    std::vector<Unit> result;
    result.reserve(layers_.size());
    for (const auto& layer : layers_) result.push_back(layer->unit());
    return result;
  }

  Score train(const Batch& batch, float scale, Parameters& parameters) override {
    const Score score = forward(batch, scale, parameters);
    for (size_t i = layers_.size(); i-- > 0;) {
      if (i >= first_trained_) {
        layers_[i]->backward(batch.size(), parameters.acquire(i), input_of(i, batch),
                             activations_[i].data(), dy_.data(),
                             i > first_trained_ ? dx_.data() : nullptr);
        parameters.release(i);
        std::swap(dx_, dy_);
      }
      parameters.gradient_ready(i);
    }
    return score;
  }

  Score evaluate(const Batch& batch, Parameters& parameters) override {
    return forward(batch, 0, parameters);
  }

 private:
  const float* input_of(size_t layer, const Batch& batch) const {
    return layer == 0 ? batch.inputs : activations_[layer - 1].data();
  }

  // Leaves the gradient of the logits in dy_.
  Score forward(const Batch& batch, float scale, Parameters& parameters) {
    for (size_t i = 0; i < layers_.size(); ++i) {
      for (Floats* floats : {&activations_[i], &dx_, &dy_}) {
        floats->reserve(batch.size() * layers_[i]->outputs());
      }
      layers_[i]->forward(batch.size(), parameters.acquire(i), input_of(i, batch),
                          activations_[i].data());
      parameters.release(i);
    }
    return cross_entropy(batch.size(), layers_.back()->outputs(), activations_.back().data(),
                         batch.labels, scale, dy_.data());
  }

  std::vector<std::unique_ptr<Layer>> layers_;
  size_t first_trained_ = 0;
  std::vector<Floats> activations_;
  Floats dy_;
  Floats dx_;
};

}  // namespace

Unit weight_and_bias(const std::string& name, const std::vector<uint64_t>& weight_shape) {
  const double fan_in =
      std::accumulate(weight_shape.begin() + 1, weight_shape.end(), 1.0, std::multiplies());
  const auto spread = static_cast<float>(1 / std::sqrt(fan_in));
  return {{{.name = name + ".weight", .shape = weight_shape, .spread = spread},
           {.name = name + ".bias", .shape = {weight_shape[0]}, .spread = spread}}};
}

std::unique_ptr<Model> sequential(std::vector<std::unique_ptr<Layer>> layers) {
  return std::make_unique<Sequential>(std::move(layers));
}

}  // namespace sgang::engine::zoo
