#include "engine/strategy/replicated.h"

#include <algorithm>

#include "base/fault.h"

namespace sgang::engine {

Replicated::Replicated(const TrainConfig& config, const std::vector<Unit>& units)
    : layout_(units),
      optimizer_(config.optimizer),
      stride_(layout_.size()),
      state_(stride_ * (1 + optimizer_.slots().size())),
      views_(units.size()) {}

std::span<const TensorView> Replicated::acquire(size_t unit) {
  return views_[unit] = layout_.views(unit, state_.data(), gradients());
}

void Replicated::initialize(uint64_t seed) {
  std::ranges::fill(state_.span(), 0.0F);
  layout_.initialize(state_.data(), seed);
}

void Replicated::apply(uint64_t update, const float* reduced) {
  for (const auto& [spec, place] : layout_.tensors()) {
    float* const weights = state_.data() + place.first;
    if (spec.trained) {
      optimizer_.apply(update, reduced + place.first, weights, place.count, stride_);
    } else {
      comm::reduce(weights, reduced + place.first, place.count, comm::DataType::float32,
                   comm::Reduction::sum);
    }
    fault_point("step.updating");
  }
}

std::vector<checkpoint::Tensor> Replicated::tensors() const {
  std::vector<std::string> prefixes{std::string(checkpoint::weights_prefix)};
  for (const std::string& slot : optimizer_.slots()) prefixes.push_back(slot + "/");
  std::vector<checkpoint::Tensor> result;
  for (const std::string& prefix : prefixes) {
    for (const auto& [spec, place] : layout_.tensors()) {
      result.push_back({prefix + spec.name, spec.shape});
    }
  }
  return result;
}

std::vector<checkpoint::Slice> Replicated::slices(int rank, int size) {
  const Share mine = share_of(state_.size(), size, rank);
  const std::vector<checkpoint::Tensor> all = tensors();
  const size_t per_slot = layout_.tensors().size();
  std::vector<checkpoint::Slice> result;
  for (size_t i = 0; i < all.size(); ++i) {
    const Share place = layout_.tensors()[i % per_slot].place;
    const size_t start = i / per_slot * stride_ + place.first;
    const size_t first = std::max(start, mine.first);
    const size_t end = std::min(start + place.count, mine.first + mine.count);
    if (first < end) {
      result.push_back({all[i], first - start, state_.span().subspan(first, end - first)});
    }
  }
  return result;
}

void Replicated::send_state(comm::Communicator& communicator, int peer) {
  communicator.run(
      {.verb = comm::Verb::send, .buffer = comm::Buffer::of(state_.span()), .peer = peer});
}

void Replicated::receive_state(comm::Communicator& communicator, int peer, bool keep_until_whole) {
  if (keep_until_whole) incoming_.reserve(state_.size());
  const Floats& into = keep_until_whole ? incoming_ : state_;
  communicator.run(
      {.verb = comm::Verb::receive, .buffer = comm::Buffer::of(into.span()), .peer = peer});
  if (keep_until_whole) std::swap(state_, incoming_);
  incoming_ = {};
}

}  // namespace sgang::engine
