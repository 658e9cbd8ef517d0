// The layers that treat each row of a sample alike.

#include "base/error.h"
#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {
namespace {

class Dense final : public FixedLayer {
 public:
  Dense(Workshop& workshop, std::vector<TensorSpec> tensors, Activation activation, size_t rows)
      : FixedLayer(workshop, rows * tensors[0].shape[1], rows * tensors[0].shape[0]),
        rows_(rows),
        linear_(shop, tensors[0].shape[1], tensors[0].shape[0], activation) {
    own = {std::move(tensors)};
  }

  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) override {
    linear_.forward(batch.size() * rows_, tensors, x, y);
  }
  void backward(const Batch& batch, Tensors tensors, const float* x, const float* y, float* dy,
                float* dx) override {
    linear_.backward(batch.size() * rows_, tensors, x, y, dy, dx);
  }

 private:
  size_t rows_;
  Linear linear_;
};

class LayerNorm final : public FixedLayer {
 public:
  LayerNorm(Workshop& workshop, const std::string& name, size_t width, float epsilon, size_t rows)
      : FixedLayer(workshop, rows * width, rows * width), rows_(rows), norm_(shop, width, epsilon) {
    own = {norm_.tensors(name)};
  }

  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) override {
    norm_.forward(batch.size() * rows_, tensors, x, y);
  }
  void backward(const Batch& batch, Tensors tensors, const float* /*x*/, const float* /*y*/,
                float* dy, float* dx) override {
    norm_.backward(batch.size() * rows_, tensors, dy, dx != nullptr ? dx : dy);
  }

 private:
  size_t rows_;
  Norm norm_;
};

class Dropping final : public FixedLayer {
 public:
  Dropping(Workshop& workshop, size_t width, float rate, size_t rows)
      : FixedLayer(workshop, rows * width, rows * width), width_(width), rate_(rate), rows_(rows) {}

  void forward(const Batch& batch, Tensors /*tensors*/, const float* x, float* y) override {
    shop.compute.run(cuda::Drop{by_rows(batch.size() * rows_, width_), x,
                                shop.dropout(batch, rows_, site_, rate_), y});
  }
  void backward(const Batch& batch, Tensors tensors, const float* /*x*/, const float* /*y*/,
                float* dy, float* dx) override {
    if (dx != nullptr) forward(batch, tensors, dy, dx);
  }

 private:
  size_t width_;
  float rate_;
  size_t rows_;
  uint32_t site_ = shop.new_site();
};

}  // namespace

std::unique_ptr<Layer> dense(Workshop& shop, std::vector<TensorSpec> tensors, Activation activation,
                             size_t rows) {
  return std::make_unique<Dense>(shop, std::move(tensors), activation, rows);
}

std::unique_ptr<Layer> layer_norm(Workshop& shop, const std::string& name, size_t width,
                                  float epsilon, size_t rows) {
  return std::make_unique<LayerNorm>(shop, name, width, epsilon, rows);
}

std::unique_ptr<Layer> dropout(Workshop& shop, size_t width, float rate, size_t rows) {
  if (!(rate >= 0 && rate < 1))
    throw InputError("dropout must be at least 0 and below 1, not {}", rate);
  return std::make_unique<Dropping>(shop, width, rate, rows);
}

}  // namespace sgang::engine::zoo
