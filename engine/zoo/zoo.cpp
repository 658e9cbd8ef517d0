#include "engine/zoo/zoo.h"

#include "base/error.h"
#include "engine/zoo/layer.h"

namespace sgang::engine::zoo {
namespace {

using Layers = std::vector<std::unique_ptr<Layer>>;

void add_dense_head(Layers& layers, size_t inputs, const std::vector<uint64_t>& hidden,
                    size_t classes) {
  int number = 1;
  for (const uint64_t width : hidden) {
    layers.push_back(dense(fmt::format("fc{}", number++), inputs, width, Activation::relu));
    inputs = width;
  }
  layers.push_back(dense(fmt::format("fc{}", number), inputs, classes, Activation::none));
}

void add_convolutions(Layers& layers, SampleShape shape) {
  if (shape.height < 10 || shape.width < 10) {
    throw InputError("the cnn needs images of at least 10x10, and these are {}x{}", shape.height,
                     shape.width);
  }
  // Pooling drops an odd last row and column, so some pixels never reach the result. Working back
  // from the last stage gives the part of the image that does, and nothing else is computed.
  const auto after = [](size_t extent) { return (extent - 2) / 2; };
  const auto before = [](size_t extent) { return 2 * extent + 2; };
  const ImageShape last{after(after(shape.height)), after(after(shape.width)), 64};
  const ImageShape middle{before(last.height), before(last.width), 32};
  const ImageShape first{before(middle.height), before(middle.width), 1};
  layers.push_back(crop({shape.height, shape.width, 1}, first.height, first.width));
  layers.push_back(conv_pool("conv1", first, middle.channels));
  layers.push_back(conv_pool("conv2", middle, last.channels));
  layers.push_back(flatten(last));
}

}  // namespace

std::unique_ptr<Model> make_model(const TrainConfig& config, SampleShape shape) {
  Layers layers;
  if (config.model == "mlp") {
    add_dense_head(layers, shape.size(), config.hidden, config.classes);
  } else if (config.model == "cnn") {
    add_convolutions(layers, shape);
    add_dense_head(layers, layers.back()->outputs(), {128}, config.classes);
  } else {
    throw InputError("there is no model named {}", config.model);
  }
  return sequential(std::move(layers));
}

}  // namespace sgang::engine::zoo
