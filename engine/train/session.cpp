#include "engine/train/session.h"

#include <cmath>

#include "base/fault.h"
#include "engine/cpu/kernels.h"
#include "engine/train/loss_scale.h"

namespace sgang::engine {

void require_finite(double loss, const char* what, uint64_t step) {
  if (std::isfinite(loss)) return;
  throw InputError("the {} is not finite at step {}; try a lower train.optimizer.lr", what, step);
}

Session::Session(const Config& config, Strategy& strategy, comm::Membership& membership)
    : Transaction(config, membership), strategy_(strategy), state_(config, strategy, membership) {}

Score Session::reduce(const Score& score) {
  const comm::Ticket votes =
      start_voting(score.loss, score.correct, communicator().rank() == 0, true);
  strategy_.reduce();
  finish_voting(votes);
  require_finite(vote(Vote::loss), "loss", progress().step + 1);
  return {vote(Vote::loss), vote(Vote::correct)};
}

bool Session::agree(int leader, bool settled) {
  heard_ = progress();
  communicator().run({.verb = comm::Verb::broadcast,
                      .buffer = comm::Buffer::of(std::span(&heard_, 1)),
                      .peer = leader});
  state_.own.progress = heard_;
  membership_.set_step(heard_.step);
  finish_voting(start_voting(0, 0, communicator().rank() == leader, settled));
  return !agreed(Vote::unsettled);
}

bool Session::wants_agreement(Clock::time_point last_one) const {
  const bool to_publish = saver_.pending() && !saver_.writing() && Clock::now() - last_one > 200ms;
  return membership_.stop_requested() || membership_.regroup_requested() || time_to_save() ||
         to_publish || comm::save_requested;
}

Session::Decision Session::decide(Position next, double lr, double loss_scale) {
  const TrainConfig& train = config_.train;
  const bool scaled = train.precision == Precision::fp16;
  Decision decision{{.lr = lr, .unscale = static_cast<float>(1 / loss_scale)}, progress()};
  auto& [update, after] = decision;
  const float largest = scaled || train.clip != 0 ? strategy_.largest_gradient() : 0;
  if (scaled) {
    adjust_loss_scale(train.loss_scale, !std::isfinite(largest), after);
  } else {
    require_finite(largest, "gradient", after.step + 1);
  }
  if (std::isfinite(largest)) update.number = ++after.updates;
  if (std::isfinite(largest) && train.clip != 0) {
    // PyTorch's formula.
    const double norm = strategy_.gradient_norm(largest) / loss_scale;
    update.clip = static_cast<float>(std::min(train.clip / (norm + 1e-6), 1.0));
  }
  ++after.step;
  after.epoch = next.epoch;
  after.offset = next.offset;
  return decision;
}

void Session::commit(const Decision& decision) {
  fault_point("step.reduced");
  saver_.await_copy();
  if (decision.update.number != 0) strategy_.commit(decision.update);
  state_.own.last_update = decision.update;
  advance(decision.progress);
}

Saver::Contents Session::contents() {
  cuda::Compute& from = strategy_.portion().compute();
  return {.tensors = strategy_.portion().tensors(),
          .slices = strategy_.own_slices(),
          .copy = std::bind_front(&cuda::Compute::copy, &from),
          .sound = [](const checkpoint::Slice& slice) { return all_finite(slice.values); },
          .sparing = !replicated()};
}

}  // namespace sgang::engine
