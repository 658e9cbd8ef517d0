#include "engine/optimizer/optimizer.h"

#include "engine/model/threads.h"
#include "engine/optimizer/formulas.h"

namespace sgang::engine {
namespace {

// One pass over memory for the whole update.
template <typename Formula, typename... Slots>
SGANG_VECTORIZED void sweep(Formula formula, size_t count, const float* gradients, float* weights,
                            Slots*... slots) {
#pragma omp simd
  for (size_t i = 0; i < count; ++i) formula(gradients[i], weights[i], slots[i]...);
}

AdamFormula adam_at(const OptimizerConfig& config, uint64_t update) {
  const double first = 1 - std::pow(config.beta1, static_cast<double>(update));
  const double second = std::sqrt(1 - std::pow(config.beta2, static_cast<double>(update)));
  return {.step_size = static_cast<float>(config.lr * second / first),
          .one_minus_beta1 = static_cast<float>(1 - config.beta1),
          .one_minus_beta2 = static_cast<float>(1 - config.beta2),
          .eps = static_cast<float>(config.eps * second),
          .weight_decay = static_cast<float>(config.weight_decay)};
}

}  // namespace

std::vector<std::string> Optimizer::slots() const {
  if (config_.type == "adam") return {"adam.mean", "adam.square"};
  if (config_.momentum != 0) return {"sgd.velocity"};
  return {};
}

void Optimizer::apply(uint64_t update, const float* gradients, float* weights, size_t count,
                      size_t slot_stride) const {
  const SgdFormula sgd{static_cast<float>(config_.lr), static_cast<float>(config_.momentum),
                       static_cast<float>(config_.weight_decay)};
  parallel_for(count, 16384, [&](Share part) {
    const float* const gradient = gradients + part.first;
    float* const weight = weights + part.first;
    if (config_.type == "adam") {
      sweep(adam_at(config_, update), part.count, gradient, weight, weight + slot_stride,
            weight + 2 * slot_stride);
    } else if (config_.momentum != 0) {
      sweep(sgd, part.count, gradient, weight, weight + slot_stride);
    } else {
      sweep(sgd, part.count, gradient, weight);
    }
  });
}

}  // namespace sgang::engine
