#include "engine/zoo/sequential.h"

#include "base/error.h"

namespace sgang::engine::zoo {

Sequential::Sequential(Workshop& workshop, Layers layers, size_t inputs, size_t classes)
    : compute_(workshop.compute),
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
Score Sequential::forward(Batch& batch, float scale, Parameters& parameters) {
  const Targets targets = prepare(batch);
  inputs_ = compute_.device() == nullptr
                ? batch.inputs
                : uploaded_.upload(batch.inputs, batch.size() * layers_.front()->inputs());
  const int32_t* const labels = labels_.upload(targets.labels);
  const float* const weights = weights_.of(targets.weights);
  for (size_t i = 0; i < layers_.size(); ++i) {
    layers_[i]->forward(batch, parameters.acquire(i, Direction::forward), input_of(i),
                        activations_[i].reserve(batch.size() * layers_[i]->outputs()));
    parameters.release(i);
  }
  const size_t rows = targets.labels.size();
  compute_.run(cuda::CrossEntropy{by_rows(rows, classes_), activations_.back().data(), labels,
                                  weights, scale, gradient_of(layers_.size() - 1, batch),
                                  results_.reserve(2 * rows)});
  // Now: to wait for a GPU during the backward pass would keep the gradients from being sent.
  const std::vector<float> results = results_.download(2 * rows);
  Score score;
  for (size_t row = 0; row < rows; ++row) score += {results[2 * row], results[2 * row + 1]};
  return score;
}

Score Sequential::train(const Batch& batch, float scale, Parameters& parameters) {
  Batch seen = batch;
  const Score score = forward(seen, scale, parameters);
  for (size_t i = layers_.size(); i-- > 0;) {
    if (i >= first_trained_) {
      layers_[i]->backward(seen, parameters.acquire(i, Direction::backward), input_of(i),
                           activations_[i].data(), gradient_of(i, seen),
                           i > first_trained_ ? gradient_of(i - 1, seen) : nullptr);
      parameters.release(i);
    }
    parameters.gradient_ready(i);
  }
  return score;
}

Score Sequential::evaluate(const Batch& batch, Parameters& parameters) {
  Batch seen = batch;
  return forward(seen, 0, parameters);
}

}  // namespace sgang::engine::zoo
