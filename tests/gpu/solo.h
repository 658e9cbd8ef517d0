#pragma once

#include <numeric>

#include "engine/model/layout.h"
#include "engine/model/random.h"
#include "engine/optimizer/optimizer.h"
#include "engine/zoo/zoo.h"

namespace sgang::test {

// A BERT with no size that is a multiple of a vector's.
inline engine::TrainConfig small_bert() {
  return {
      .model = {engine::ModelKind::bert},
      .bert = {
          .layers = 2, .heads = 3, .hidden = 18, .feed_forward = 29, .mask = 0.3, .positions = 15}};
}

inline std::vector<std::string> numbered_words(size_t count) {
  std::vector<std::string> words{"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"};
  while (words.size() < count) words.push_back(std::to_string(words.size()));
  return words;
}

// The sample with this id. Text is of uneven length.
inline void make_up_sample(uint64_t id, engine::SampleShape shape, size_t words, float* inputs,
                           int32_t* labels) {
  for (size_t i = 0; i < shape.size(); ++i) inputs[i] = engine::uniform(id, i);
  labels[0] = static_cast<int32_t>(id % 10);
  for (size_t i = 0; i < shape.tokens; ++i) {
    labels[i] = i + id % 4 < shape.tokens ? static_cast<int32_t>(engine::derive(id, i) % words)
                                          : engine::no_token;
  }
}

// A model on one processor, with plain storage and one made-up batch.
class Solo final : public engine::Parameters {
 public:
  Solo(cuda::Compute& compute, const engine::TrainConfig& config, engine::SampleShape shape,
       size_t samples, size_t words = 43)
      : compute_(compute),
        optimizer_(config.optimizer),
        zoo_(engine::zoo::open(compute, config, shape, numbered_words(words))),
        model_(engine::zoo::make_model(*zoo_, config)),
        ids_(samples),
        inputs_(samples * shape.size()),
        labels_(samples * shape.labels()) {
    std::vector<float> start(layout.size());
    std::vector<float> stale(layout.size());
    for (const auto& [spec, place] : layout.tensors()) {
      engine::initialize(spec, 1, 0, std::span(start).subspan(place.first, place.count));
      // Not zero, so that a layer that adds where it should overwrite is caught.
      std::fill_n(&stale[place.first], place.count, 9.0F);
    }
    gradients.upload(stale);
    weights.upload(start);
    std::iota(ids_.begin(), ids_.end(), 0);
    for (const uint64_t id : ids_) {
      make_up_sample(id, shape, words, inputs_.data() + id * shape.size(),
                     &labels_[id * shape.labels()]);
    }
  }

  // These return the summed loss. The batch may leave out its first few samples.
  double train(size_t skipped = 0) {
    ready.clear();
    return model_
        ->train({std::span(ids_).subspan(skipped), 0,
                 inputs_.data() + skipped * inputs_.size() / ids_.size(),
                 labels_.data() + skipped * labels_.size() / ids_.size(), 1, true},
                1, *this)
        .loss;
  }
  double step() {
    const double loss = train();
    optimizer_.apply(
        compute_,
        {.number = ++updates_, .lr = 0.01, .unscale = 1.0F / static_cast<float>(ids_.size())},
        gradients.data(), weights.data(), layout.size(), slots_.reserve(2 * layout.size()),
        layout.size());
    return loss;
  }

  std::span<const engine::TensorView> acquire(size_t unit, engine::Direction /*way*/) override {
    views_.clear();
    for (const auto& [owner, offset] : layout.addresses(unit)) {
      const size_t at = layout.unit_place(owner).first + offset;
      views_.push_back({weights.data() + at, gradients.data() + at});
    }
    return views_;
  }
  void release(size_t /*unit*/) override {}
  void gradient_ready(size_t unit) override { ready.push_back(unit); }

 private:
  cuda::Compute& compute_;
  engine::Optimizer optimizer_;
  std::unique_ptr<engine::Zoo> zoo_;
  std::unique_ptr<engine::Model> model_;
  std::vector<uint64_t> ids_;
  std::vector<float> inputs_;
  std::vector<int32_t> labels_;
  std::vector<engine::TensorView> views_;
  cuda::Array<float> slots_{compute_};
  uint64_t updates_ = 0;

 public:
  const engine::Layout layout{model_->units()};
  cuda::Array<float> weights{compute_};
  cuda::Array<float> gradients{compute_};
  std::vector<size_t> ready;
};

}  // namespace sgang::test
