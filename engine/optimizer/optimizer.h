#pragma once

#include <string>
#include <vector>

#include "engine/config/config.h"

namespace sgang::engine {

// Element by element, so a strategy may apply it to any part of the weights.
class Optimizer {
 public:
  explicit Optimizer(OptimizerConfig config) : config_(std::move(config)) {}

  // The names of the values that it keeps for each weight. They start at zero.
  std::vector<std::string> slots() const;

  // Update number `update`, from 1. Slot k of weights[i] is weights[i + (k + 1) * slot_stride].
  void apply(uint64_t update, const float* gradients, float* weights, size_t count,
             size_t slot_stride) const;

 private:
  OptimizerConfig config_;
};

}  // namespace sgang::engine
