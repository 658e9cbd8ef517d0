#include "engine/optimizer/optimizer.h"

#include <algorithm>
#include <numbers>

namespace sgang::engine {

std::vector<std::string> Optimizer::slots() const {
  if (config_.type != OptimizerType::sgd) return {"adam.mean", "adam.square"};
  if (config_.momentum != 0) return {"sgd.velocity"};
  return {};
}

void Optimizer::apply(cuda::Compute& compute, const Update& update, const float* gradients,
                      float* weights, size_t count, float* slots, size_t slot_stride) const {
  const auto real = [](double value) { return static_cast<float>(value); };
  const float scale = update.unscale * update.clip;
  if (config_.type == OptimizerType::sgd) {
    return compute.run(cuda::Sgd{count, gradients, weights, config_.momentum != 0 ? slots : nullptr,
                                 scale, real(update.lr), real(config_.momentum),
                                 real(config_.weight_decay)});
  }
  const double first = 1 - std::pow(config_.beta1, static_cast<double>(update.number));
  const double second = std::sqrt(1 - std::pow(config_.beta2, static_cast<double>(update.number)));
  const bool decoupled = config_.type == OptimizerType::adamw;
  compute.run(cuda::Adam{count, gradients, weights, slots, slots + slot_stride, scale,
                         real(update.lr * second / first), real(1 - config_.beta1),
                         real(1 - config_.beta2), real(config_.eps * second),
                         real(decoupled ? 0 : config_.weight_decay),
                         real(decoupled ? 1 - update.lr * config_.weight_decay : 1)});
}

double learning_rate(const TrainConfig& config, uint64_t done, uint64_t last_step) {
  const ScheduleConfig& schedule = config.schedule;
  const double peak = config.optimizer.lr;
  // DeepSpeed first steps its scheduler after the first update. Until then the cosine's rate is 0.
  const bool cosine = schedule.type == ScheduleType::cosine;
  if (schedule.lag && done == 0) return cosine ? 0 : schedule.warmup_from;
  const auto t = static_cast<double>(schedule.lag ? done - 1 : done);
  const auto warmup = static_cast<double>(schedule.warmup);
  if (t < warmup) {
    const bool by_log = schedule.warmup_shape == WarmupShape::log && schedule.warmup > 1;
    return std::lerp(schedule.warmup_from, peak,
                     by_log ? std::log1p(t) / std::log(warmup) : t / warmup);
  }
  if (schedule.type == ScheduleType::constant) return peak;
  const auto end = static_cast<double>(schedule.steps != 0 ? schedule.steps : last_step);
  if (schedule.lag && end <= warmup) return schedule.final_lr;
  // DeepSpeed's cosine makes up the lag once the warm-up is over.
  const double fallen = t - warmup + (schedule.lag && cosine ? 1 : 0);
  const double way = std::min(fallen / std::max(end - warmup, 1.0), 1.0);
  return std::lerp(peak, schedule.final_lr,
                   cosine ? (1 - std::cos(std::numbers::pi * way)) / 2 : way);
}

}  // namespace sgang::engine
