// The layers for images.

#include "base/error.h"
#include "cuda/api/convolution.h"
#include "engine/zoo/layers.h"

namespace sgang::engine::zoo {
namespace {

class Convolution final : public FixedLayer {
 public:
  Convolution(Workshop& workshop, const std::string& name, SampleShape input, size_t filters)
      : FixedLayer(workshop, input.size(),
                   (input.height / 2 - 1) * (input.width / 2 - 1) * filters),
        work_(shop.compute.conv_pool({input.height, input.width, input.channels, filters})) {
    own = {weight_and_bias(name, {filters, input.channels, 3, 3})};
  }

  void forward(const Batch& batch, Tensors tensors, const float* x, float* y) override {
    work_->forward(batch.size(), tensors[0].value, tensors[1].value, x, y);
  }
  void backward(const Batch& batch, Tensors tensors, const float* x, const float* /*y*/, float* dy,
                float* dx) override {
    work_->backward(batch.size(), tensors[0].value, x, dy, tensors[0].gradient, tensors[1].gradient,
                    dx);
  }

 private:
  std::unique_ptr<cuda::ConvPool> work_;
};

// Output i is the input at places[i]. No place is there twice.
class Rearrangement final : public FixedLayer {
 public:
  Rearrangement(Workshop& workshop, size_t inputs, const std::vector<int32_t>& places)
      : FixedLayer(workshop, inputs, places.size()) {
    std::vector<int32_t> back(inputs, -1);
    for (size_t i = 0; i < places.size(); ++i) back[places[i]] = static_cast<int32_t>(i);
    places_.upload(places);
    back_.upload(back);
  }

  void forward(const Batch& batch, Tensors /*tensors*/, const float* x, float* y) override {
    shop.compute.run(
        cuda::Permute{by_rows(batch.size(), outputs()), x, inputs(), places_.data(), y});
  }
  void backward(const Batch& batch, Tensors /*tensors*/, const float* /*x*/, const float* /*y*/,
                float* dy, float* dx) override {
    if (dx == nullptr) return;
    shop.compute.run(
        cuda::Permute{by_rows(batch.size(), inputs()), dy, outputs(), back_.data(), dx});
  }

 private:
  cuda::Array<int32_t> places_{shop.compute};
  cuda::Array<int32_t> back_{shop.compute};
};

}  // namespace

std::unique_ptr<Layer> conv_pool(Workshop& shop, const std::string& name, SampleShape input,
                                 size_t filters) {
  if (input.height < 4 || input.width < 4 || input.height % 2 != 0 || input.width % 2 != 0) {
    throw InputError("{} needs an even height and width of at least 4, not {}x{}", name,
                     input.height, input.width);
  }
  return std::make_unique<Convolution>(shop, name, input, filters);
}

std::unique_ptr<Layer> crop(Workshop& shop, SampleShape input, size_t height, size_t width) {
  if (height > input.height || width > input.width) {
    throw InputError("cannot crop {}x{} to {}x{}", input.height, input.width, height, width);
  }
  const size_t kept = width * input.channels;
  std::vector<int32_t> places;
  for (size_t i = 0; i < height * kept; ++i) {
    places.push_back(static_cast<int32_t>(i / kept * input.width * input.channels + i % kept));
  }
  return std::make_unique<Rearrangement>(shop, input.size(), places);
}

std::unique_ptr<Layer> flatten(Workshop& shop, SampleShape input) {
  return std::make_unique<Rearrangement>(
      shop, input.size(), cuda::transposition(input.height * input.width, input.channels));
}

}  // namespace sgang::engine::zoo
