// The built-in models, made as a user's would be, and the loading of a user's.

#include <dlfcn.h>
#include <unistd.h>

#include <cmath>

#include "base/error.h"
#include "engine/zoo/zoo.h"

namespace sgang::engine::zoo {
namespace {

std::unique_ptr<Model> with_dense_head(Zoo& zoo, Layers layers,
                                       const std::vector<uint64_t>& hidden) {
  size_t inputs = layers.empty() ? zoo.shape().size() : layers.back()->outputs();
  int number = 1;
  for (const uint64_t width : hidden) {
    layers.push_back(zoo.dense(fmt::format("fc{}", number++), inputs, width, Activation::relu));
    inputs = width;
  }
  layers.push_back(zoo.dense(fmt::format("fc{}", number), inputs, zoo.classes(), Activation::none));
  return zoo.classifier(std::move(layers));
}

Layers convolutions(Zoo& zoo) {
  SampleShape shape = zoo.shape();
  if (const auto side = static_cast<size_t>(std::sqrt(shape.width));
      shape.height == 1 && side * side == shape.width) {
    shape.height = shape.width = side;
  }
  if (shape.height < 10 || shape.width < 10) {
    throw InputError("the cnn needs images of at least 10x10, and these are {}x{}", shape.height,
                     shape.width);
  }
  // Pooling drops an odd last row and column, so some pixels never reach the result. Working back
  // from the last stage gives the part of the image that does, and nothing else is computed.
  const auto after = [](size_t extent) { return (extent - 2) / 2; };
  const auto before = [](size_t extent) { return 2 * extent + 2; };
  const SampleShape last{after(after(shape.height)), after(after(shape.width)), 64};
  const SampleShape middle{before(last.height), before(last.width), 32};
  const SampleShape first{before(middle.height), before(middle.width), shape.channels};
  Layers layers;
  layers.push_back(zoo.crop(shape, first.height, first.width));
  layers.push_back(zoo.conv_pool("conv1", first, middle.channels));
  layers.push_back(zoo.conv_pool("conv2", middle, last.channels));
  layers.push_back(zoo.flatten(last));
  return layers;
}

std::unique_ptr<Model> bert(Zoo& zoo, const BertConfig& config) {
  const Encoder encoder{config.hidden, static_cast<float>(config.dropout),
                        static_cast<float>(config.epsilon)};
  Layers layers;
  for (size_t i = 0; i < config.layers; ++i) {
    const std::string name = fmt::format("bert.encoder.layer.{}", i);
    layers.push_back(zoo.attention(name, encoder, config.heads));
    layers.push_back(zoo.feed_forward(name, encoder, config.feed_forward));
  }
  return zoo.masked_language_model(encoder, std::move(layers));
}

std::unique_ptr<Model> from_library(Zoo& zoo, const std::string& path) {
  if (::access(path.c_str(), F_OK) != 0)
    throw InputError("there is no {}; `sgang zoo build` builds a model", path);
  // Never closed: the model has its code there.
  void* const library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw InputError("cannot load the model: {}", ::dlerror());
  const auto version = reinterpret_cast<int (*)()>(::dlsym(library, "sgang_model_interface"));
  const auto make = reinterpret_cast<Model* (*)(Zoo*)>(::dlsym(library, "sgang_model_make"));
  if (version == nullptr || make == nullptr) {
    throw InputError("{} holds no model: its source needs a line SGANG_MODEL(function)", path);
  }
  if (version() > model_interface) {
    throw InputError("{} was built for a later sgang; build it again with `sgang zoo build`", path);
  }
  try {
    std::unique_ptr<Model> model(make(&zoo));
    if (!model) throw InputError("it made no model");
    return model;
  } catch (const std::exception& error) {
    throw InputError("{}: {}", path, error.what());
  }
}

}  // namespace

std::unique_ptr<Model> make_model(Zoo& zoo, const TrainConfig& config) {
  switch (config.model.kind) {
    case ModelKind::mlp:
      return with_dense_head(zoo, {}, config.hidden);
    case ModelKind::cnn:
      return with_dense_head(zoo, convolutions(zoo), {128});
    case ModelKind::bert:
      return bert(zoo, config.bert);
    case ModelKind::library:
      break;
  }
  return from_library(zoo, config.model.library);
}

}  // namespace sgang::engine::zoo
