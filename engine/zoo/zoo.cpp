#include "engine/zoo/zoo.h"

#include "base/error.h"
#include "engine/zoo/sequential.h"

namespace sgang::engine::zoo {
namespace {

cuda::DataType type_of(Precision precision) {
  if (precision == Precision::bf16) return cuda::DataType::bfloat16;
  return precision == Precision::fp16 ? cuda::DataType::float16 : cuda::DataType::float32;
}

class Catalogue final : public Zoo {
 public:
  Catalogue(cuda::Compute& compute, const TrainConfig& config, SampleShape shape,
            std::vector<std::string> vocabulary)
      : shop_(compute, type_of(config.precision), shape.tokens,
              config.strategy != StrategyKind::zero3),
        shape_(shape),
        classes_(config.classes),
        options_(config.options),
        masking_{std::move(vocabulary), config.bert.embeddings, config.bert.positions,
                 config.bert.kinds, config.bert.mask} {
    masking_.embeddings = std::max(masking_.embeddings, masking_.vocabulary.size());
    masking_.positions = std::max(masking_.positions, shape.tokens);
  }

  SampleShape shape() const override { return shape_; }
  size_t classes() const override { return classes_; }
  const std::vector<std::string>& vocabulary() const override { return masking_.vocabulary; }
  const std::map<std::string, std::string>& options() const override { return options_; }
  bool on_host() const override { return shop_.compute.device() == nullptr; }

  std::unique_ptr<Layer> dense(const std::string& name, size_t inputs, size_t outputs,
                               Activation activation, size_t rows) override {
    return zoo::dense(shop_, weight_and_bias(name, {outputs, inputs}), activation, rows);
  }
  std::unique_ptr<Layer> layer_norm(const std::string& name, size_t width, float epsilon,
                                    size_t rows) override {
    return zoo::layer_norm(shop_, name, width, epsilon, rows);
  }
  std::unique_ptr<Layer> dropout(size_t width, float rate, size_t rows) override {
    return zoo::dropout(shop_, width, rate, rows);
  }
  std::unique_ptr<Layer> conv_pool(const std::string& name, SampleShape input,
                                   size_t filters) override {
    return zoo::conv_pool(shop_, name, input, filters);
  }
  std::unique_ptr<Layer> crop(SampleShape input, size_t height, size_t width) override {
    return zoo::crop(shop_, input, height, width);
  }
  std::unique_ptr<Layer> flatten(SampleShape input) override { return zoo::flatten(shop_, input); }
  std::unique_ptr<Layer> attention(const std::string& name, const Encoder& encoder,
                                   size_t heads) override {
    return zoo::attention(shop_, name, encoder, heads);
  }
  std::unique_ptr<Layer> feed_forward(const std::string& name, const Encoder& encoder,
                                      size_t width) override {
    return zoo::feed_forward(shop_, name, encoder, width);
  }

  std::unique_ptr<Model> classifier(Layers layers) override {
    if (shape_.tokens != 0) throw InputError("a classifier needs data with labels, not text");
    if (const size_t outputs = layers.empty() ? 0 : layers.back()->outputs(); outputs != classes_) {
      throw InputError("the model's last layer gives {} values, and train.classes is {}", outputs,
                       classes_);
    }
    return std::make_unique<Sequential>(shop_, std::move(layers), shape_.size(), classes_);
  }
  std::unique_ptr<Model> masked_language_model(const Encoder& encoder, Layers layers) override {
    return zoo::masked_language_model(shop_, encoder, masking_, std::move(layers));
  }

 private:
  Workshop shop_;
  SampleShape shape_;
  size_t classes_;
  std::map<std::string, std::string> options_;
  Masking masking_;
};

}  // namespace

std::unique_ptr<Zoo> open(cuda::Compute& compute, const TrainConfig& config, SampleShape shape,
                          std::vector<std::string> vocabulary) {
  return std::make_unique<Catalogue>(compute, config, shape, std::move(vocabulary));
}

}  // namespace sgang::engine::zoo
