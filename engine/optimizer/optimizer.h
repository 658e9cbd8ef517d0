#pragma once

#include <string>
#include <vector>

#include "cuda/api/compute.h"
#include "engine/config/config.h"

namespace sgang::engine {

// What all who hold a part of the weights do to it in one step.
struct Update {
  uint64_t number = 0;  // from 1; 0 for a step that is skipped
  double lr = 0;
  float unscale = 1;  // takes the loss scale out of the gradient
  float clip = 1;
};

// Element by element, so a strategy may apply it to any part of the weights.
class Optimizer {
 public:
  explicit Optimizer(const OptimizerConfig& config) : config_(config) {}

  // The names of the values that it keeps for each weight. They start at zero.
  std::vector<std::string> slots() const;

  // Slot k of weights[i] is slots[i + k * slot_stride].
  void apply(cuda::Compute& compute, const Update& update, const float* gradients, float* weights,
             size_t count, float* slots, size_t slot_stride) const;

 private:
  OptimizerConfig config_;
};

// After `done` updates of a job that ends at `last_step`.
double learning_rate(const TrainConfig& config, uint64_t done, uint64_t last_step);

}  // namespace sgang::engine
