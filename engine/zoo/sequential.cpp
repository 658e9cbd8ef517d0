#include "engine/zoo/sequential.h"

#include "base/error.h"

namespace sgang::engine::zoo {

Sequential::Sequential(Workshop& workshop, Layers layers, size_t inputs, size_t classes)
    : compute_(workshop.compute),
      transfers_(workshop.transfers),
      layers_(std::move(layers)),
      classes_(classes),
      activations_(layers_.size(), cuda::Array<float>(compute_)),
      gradients_(2, cuda::Array<float>(compute_)) {
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (layers_[i]->inputs() != inputs) {
      throw InputError("layer {} of the model takes {} values, and is given {}", i + 1,
                       layers_[i]->inputs(), inputs);
    }
    inputs = layers_[i]->outputs();
    if (i > 0) workshop.chain(*layers_[i - 1], *layers_[i]);
    if (first_trained_ == i && layers_[i]->unit().tensors.empty()) ++first_trained_;
  }
}

std::vector<Unit> Sequential::units() const {
  std::vector<Unit> result;
  for (const auto& layer : layers_) result.push_back(layer->unit());
  return result;
}

Sequential::Targets Sequential::prepare(Batch& batch) {
  return {{batch.labels, batch.labels + batch.size()}, std::vector<float>(batch.size(), 1)};
}

const float* Sequential::input_of(size_t layer) const {
  return layer == 0 ? inputs_ : activations_[layer - 1].data();
}

float* Sequential::gradient_of(size_t layer, const Batch& batch) {
  return gradients_[layer % 2].reserve(batch.size() * layers_[layer]->outputs());
}

// Leaves the gradient of the last layer's output.
void Sequential::forward(Batch& batch, float scale, Parameters& parameters) {
  const Targets targets = prepare(batch);
  inputs_ =
      compute_.device() == nullptr
          ? batch.inputs
          : transfers_.upload(uploaded_, {batch.inputs, batch.size() * layers_.front()->inputs()});
  scored_rows_ = targets.labels.size();
  const cuda::CrossEntropy loss{
      by_rows(scored_rows_, classes_),
      activations_.back().reserve(batch.size() * layers_.back()->outputs()),
      transfers_.upload(labels_, targets.labels),
      weights_.of(targets.weights),
      scale,
      gradient_of(layers_.size() - 1, batch),
      results_.reserve(2 * scored_rows_)};
  const bool handed_over = hand_over(loss);
  for (size_t i = 0; i < layers_.size(); ++i) {
    layers_[i]->forward(batch, parameters.acquire(i, Direction::forward), input_of(i),
                        activations_[i].reserve(batch.size() * layers_[i]->outputs()));
    parameters.release(i);
  }
  if (!handed_over) compute_.run(loss);
  transfers_.mark();
}

// It waits for the forward pass alone, so a GPU has the backward pass to work on meanwhile, and no
// gradient is yet ready to be sent.
Score Sequential::score() {
  std::vector<float> results(2 * scored_rows_);
  transfers_.download(results.data(), results_.data(), results.size() * sizeof(float));
  Score sum;
  for (size_t row = 0; row < scored_rows_; ++row) sum += {results[2 * row], results[2 * row + 1]};
  return sum;
}

Score Sequential::train(const Batch& batch, float scale, Parameters& parameters) {
  Batch seen = batch;
  forward(seen, scale, parameters);
  for (size_t i = layers_.size(); i-- > 0;) {
    if (i >= first_trained_) {
      layers_[i]->backward(seen, parameters.acquire(i, Direction::backward), input_of(i),
                           activations_[i].data(), gradient_of(i, seen),
                           i > first_trained_ ? gradient_of(i - 1, seen) : nullptr);
      parameters.release(i);
    }
    parameters.gradient_ready(i);
  }
  return score();
}

Score Sequential::evaluate(const Batch& batch, Parameters& parameters) {
  Batch seen = batch;
  forward(seen, 0, parameters);
  return score();
}

}  // namespace sgang::engine::zoo
