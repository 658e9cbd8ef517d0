#include "engine/strategy/strategy.h"

#include <bit>
#include <cmath>

#include "engine/strategy/servers.h"

namespace sgang::engine {

Strategy::Strategy(const TrainConfig& config, const std::vector<Unit>& units,
                   cuda::Compute& compute, cuda::Compute& holder)
    : config_(config),
      layout_(units),
      compute_(compute),
      portion_(layout_, config.optimizer, holder),
      views_(units.size()) {}

std::span<const TensorView> Strategy::acquire(size_t unit, Direction direction) {
  if (unit >= views_.size())
    throw InputError("the model asks for unit {} of {}", unit, views_.size());
  std::vector<TensorView>& views = views_[unit];
  views.clear();
  for (const auto& [owner, offset] : layout_.addresses(unit)) {
    views.push_back({weights_of(owner) + offset,
                     direction == Direction::backward ? gradients_of(owner) + offset : nullptr});
  }
  return views;
}

void Strategy::gradient_ready(size_t unit) {
  if (unit != next_ready_ || pass_ == passes_.size()) {
    throw InputError("the model calls gradient_ready({}) out of turn; the last unit goes first",
                     unit);
  }
  take_gradient(unit);
  next_ready_ = (unit == 0 ? layout_.unit_count() : unit) - 1;
  if (unit == 0) ++pass_;
}

bool Strategy::enter(comm::Communicator& communicator) {
  communicator_ = &communicator;
  return arrange();
}

std::vector<Share> Strategy::begin(size_t samples) {
  pass_ = 0;
  next_ready_ = layout_.unit_count() - 1;
  return passes_ = plan(samples);
}

void Strategy::reduce() {
  if (pass_ != passes_.size())
    throw InputError("the model has not called gradient_ready({})", next_ready_);
  finish_reducing();
}

float Strategy::largest_gradient() {
  combined_[0] = portion_.largest(reduced());
  combine(std::span(combined_).first(1), comm::Reduction::max);
  return std::bit_cast<float>(static_cast<int32_t>(combined_[0]));
}

double Strategy::gradient_norm(float largest) {
  int exponent = 0;
  std::frexp(largest, &exponent);
  // The bounds keep the scale a normal number.
  const float scale = std::ldexp(1.0F, -std::clamp(exponent, -125, 126));
  combined_ = portion_.squares(reduced(), scale);
  combine(combined_, comm::Reduction::sum);
  constexpr double unit = cuda::Squares::unit;
  return std::sqrt((static_cast<double>(combined_[0]) + static_cast<double>(combined_[1]) / unit) /
                   unit) /
         scale;
}

std::vector<Share> Strategy::begin_evaluation(size_t samples, size_t most) {
  return cut_into_passes(own_share(samples), most);
}

Share Strategy::own_share(size_t count) const {
  return share_of(count, communicator_->size(), communicator_->rank());
}

comm::Buffer Strategy::buffer(float* values, size_t count) const {
  return {values, count, comm::DataType::float32,
          compute_.device() != nullptr ? comm::Memory::device : comm::Memory::host};
}

std::vector<Share> cut_into_passes(Share whole, size_t most, std::optional<size_t> as_for) {
  const size_t samples = as_for.value_or(whole.count);
  std::vector<Share> passes(most == 0 ? std::min<size_t>(samples, 1) : divide_up(samples, most));
  for (size_t i = 0; i < passes.size(); ++i) {
    passes[i] = share_of(whole.count, passes.size(), i);
    passes[i].first += whole.first;
  }
  return passes;
}

std::unique_ptr<Strategy> make_strategy(const TrainConfig& config, const std::vector<Unit>& units,
                                        Processors processors) {
  if (is_zero(config.strategy)) return make_zero(config, units, processors);
  if (config.strategy == StrategyKind::ps)
    return std::make_unique<ParameterServers>(config, units, processors);
  return make_allreduce(config, units, processors.model);
}

}  // namespace sgang::engine
