#include "engine/train/session.h"

#include <cmath>

#include "base/fault.h"
#include "engine/train/loss_scale.h"

namespace sgang::engine {

void require_finite(double loss, const char* what, uint64_t step) {
  if (std::isfinite(loss)) return;
  throw InputError("the {} is not finite at step {}; try a lower train.optimizer.lr", what, step);
}

Session::Session(const Config& config, Strategy& strategy, comm::Membership& membership)
    : config_(config),
      strategy_(strategy),
      membership_(membership),
      state_(config, strategy, membership),
      saver_(config, membership) {}

bool Session::join(const std::string& cause) {
  saver_.await_copy();
  state_.own.owes_checkpoint |= saver_.pending().has_value();
  // The next generation may go back to the newest checkpoint, which must not change under it.
  if (!strategy_.replicated()) saver_.published();
  fault_point("join.asking");
  communicator_ = membership_.join(cause);
  if (communicator_ == nullptr) return false;
  fault_point("join.issued");

  went_back_ |= state_.reconcile(*communicator_);
  votes_ = {};
  vote(Vote::stop) = state_.own.stop ? 1 : 0;
  saver_.begin_generation(*communicator_, state_.own.incarnation);

  const int size = communicator_->size();
  const std::string transport =
      size > 1 ? communicator_->transport((communicator_->rank() + 1) % size) : "none";
  if (config_.needs_rdma && transport == "tcp") {
    throw InputError(
        "UCX has fallen back to TCP, which the job's fabric forbids; see `sgang doctor`");
  }
  membership_.report(
      protocol::Joined{communicator_->generation().number, progress().step, transport});
  return true;
}

bool Session::time_to_save() const {
  return config_.checkpoint.every_steps == 0 &&
         Clock::now() - last_save_ >= std::chrono::seconds(config_.checkpoint.every_seconds);
}

comm::Ticket Session::start_voting(const Score& score, bool keeps_time, bool settled) {
  vote(Vote::loss) = score.loss;
  vote(Vote::correct) = score.correct;
  vote(Vote::stop) = membership_.stop_requested() ? 1 : 0;
  vote(Vote::regroup) = membership_.regroup_requested() ? 1 : 0;
  vote(Vote::save) = state_.own.owes_checkpoint || (keeps_time && time_to_save()) ? 1 : 0;
  vote(Vote::still_writing) = saver_.writing() ? 1 : 0;
  vote(Vote::unsettled) = settled ? 0 : 1;
  return communicator_->start({comm::Verb::allreduce, comm::Buffer::of(std::span(votes_))});
}

Score Session::reduce(const Score& score) {
  const comm::Ticket votes = start_voting(score, communicator_->rank() == 0, true);
  strategy_.reduce();
  communicator_->wait(votes);
  require_finite(vote(Vote::loss), "loss", progress().step + 1);
  state_.own.owes_checkpoint = agreed(Vote::save);
  return {vote(Vote::loss), vote(Vote::correct)};
}

bool Session::agree(int leader, bool settled) {
  heard_ = progress();
  communicator_->run({.verb = comm::Verb::broadcast,
                      .buffer = comm::Buffer::of(std::span(&heard_, 1)),
                      .peer = leader});
  state_.own.progress = heard_;
  communicator_->wait(start_voting({}, communicator_->rank() == leader, settled));
  state_.own.owes_checkpoint = agreed(Vote::save);
  return !agreed(Vote::unsettled);
}

bool Session::wants_agreement(Clock::time_point last_one) const {
  const bool to_publish = saver_.pending() && !saver_.writing() && Clock::now() - last_one > 200ms;
  return membership_.stop_requested() || membership_.regroup_requested() || time_to_save() ||
         to_publish;
}

Session::Decision Session::decide(Position next, double lr, double loss_scale) {
  const TrainConfig& train = config_.train;
  const bool scaled = train.precision == "fp16";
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
  state_.own.progress = decision.progress;
  const uint64_t every = config_.checkpoint.every_steps;
  state_.own.owes_checkpoint |= every != 0 && progress().step % every == 0;
}

void Session::keep_saving() {
  const bool owes = state_.own.owes_checkpoint;
  // Only the next step's loss shows that a checkpoint is fit to replace the others.
  if (saver_.pending() == progress().step) return;
  if (owes || !agreed(Vote::still_writing)) saver_.finish();
  if (!owes) return;
  saver_.start(strategy_, progress());
  state_.own.owes_checkpoint = false;
  last_save_ = Clock::now();
}

void Session::save() {
  if (saver_.pending() != progress().step) {
    saver_.finish();
    if (state_.own.saved_step != progress().step) saver_.start(strategy_, progress());
  }
  if (!saver_.finish() || !saver_.published()) {
    throw Error("cannot write the checkpoint of step {} in {}", progress().step,
                config_.checkpoint.dir);
  }
  communicator_->run({.verb = comm::Verb::barrier});
  state_.own.saved_step = progress().step;
  state_.own.owes_checkpoint = false;
}

}  // namespace sgang::engine
