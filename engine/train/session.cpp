#include "engine/train/session.h"

#include <algorithm>
#include <cmath>

#include "base/fault.h"
#include "base/text.h"
#include "engine/checkpoint/reader.h"

namespace sgang::engine {

namespace {

void require_match(const Config& config, const Strategy& strategy, const fs::path& checkpoint,
                   const checkpoint::Manifest& manifest) {
  if (!config.accept_changes) {
    checkpoint::require_same_settings(checkpoint, manifest.settings, config.settings);
  }
  checkpoint::require_same_weights(checkpoint, manifest.tensors, strategy.tensors());
}

}  // namespace

void require_resumable(const Config& config, const Strategy& strategy) {
  if (checkpoint::is_committed(config.checkpoint.dir)) {
    throw InputError(
        "checkpoint.dir {} is one checkpoint; to continue from it, copy it under its own "
        "name into a new directory, and give that",
        config.checkpoint.dir);
  }
  checkpoint::use_newest(checkpoint::Directory(config.checkpoint.dir).committed(),
                         [&](const checkpoint::Entry& entry, const checkpoint::Manifest& manifest) {
                           require_match(config, strategy, entry.path, manifest);
                         });
}

Session::Session(const Config& config, Strategy& strategy, comm::Membership& membership)
    : config_(config), strategy_(strategy), membership_(membership), saver_(config, membership) {}

bool Session::join(const std::string& cause) {
  saver_.await_copy();
  owes_checkpoint_ |= saver_.pending().has_value();
  fault_point("join.asking");
  communicator_ = membership_.join(cause);
  if (communicator_ == nullptr) return false;
  fault_point("join.issued");

  exchange_reports();
  if (std::ranges::all_of(reports_, [](const Report& r) { return r.incarnation == 0; })) {
    if (communicator_->rank() == 0) load();
    exchange_reports();
  }
  fault_point("join.compared");
  catch_up();
  fault_point("join.caught_up");
  owes_checkpoint_ = std::ranges::any_of(reports_, &Report::owes_checkpoint);
  votes_ = {};
  vote(Vote::stop) = std::ranges::any_of(reports_, &Report::stop) ? 1 : 0;
  saver_.begin_generation(*communicator_, incarnation_);

  const int size = communicator_->size();
  const std::string transport =
      size > 1 ? communicator_->transport((communicator_->rank() + 1) % size) : "none";
  if (config_.needs_rdma && transport == "tcp") {
    throw InputError(
        "UCX has fallen back to TCP, which the job's fabric forbids; see `sgang doctor`");
  }
  membership_.report(
      protocol::Joined{communicator_->generation().number, progress_.step, transport});
  return true;
}

void Session::exchange_reports() {
  reports_.assign(communicator_->size(), {});
  reports_[communicator_->rank()] = {progress_, incarnation_, saved_step_, owes_checkpoint_,
                                     membership_.stop_requested()};
  communicator_->run(
      {.verb = comm::Verb::allgather, .buffer = comm::Buffer::of(std::span(reports_))});
}

void Session::load() {
  const checkpoint::Directory directory(config_.checkpoint.dir);
  // Before the claim as well as after: a run that will be refused must not displace another.
  require_resumable(config_, strategy_);
  const uint64_t incarnation = directory.claim(config_.owner, communicator_->generation().number);
  const auto resume = [&](const checkpoint::Entry& entry, const checkpoint::Manifest& manifest) {
    require_match(config_, strategy_, entry.path, manifest);
    strategy_.initialize(config_.train.seed);
    checkpoint::read_tensors(entry.path, manifest, strategy_.slices(0, 1));
    progress_ = manifest.progress;
    // Another kind of optimizer finds none of its slots there, and starts from nothing.
    if (manifest.tensors != strategy_.tensors()) progress_.updates = 0;
    log_line(fmt::format("resumed from step {} ({})", progress_.step, entry.path.native()));
    membership_.report(protocol::Resumed{progress_.step});
  };
  if (!checkpoint::use_newest(directory.committed(), resume))
    strategy_.initialize(config_.train.seed);
  saved_step_ = progress_.step;
  incarnation_ = incarnation;
}

// A death can leave some survivors one step ahead. The highest step wins. In each round, every
// rank that has its state passes it to one that has not.
void Session::catch_up() {
  const auto standing = [](const Report& r) { return std::pair(r.incarnation, r.progress.step); };
  const Report best = *std::ranges::max_element(reports_, {}, standing);
  const int rank = communicator_->rank();
  std::vector<int> order;
  std::vector<int> behind;
  for (int peer = 0; peer < communicator_->size(); ++peer) {
    (standing(reports_[peer]) == standing(best) ? order : behind).push_back(peer);
  }
  order.insert(order.end(), behind.begin(), behind.end());

  for (size_t have = order.size() - behind.size(); have < order.size(); have *= 2) {
    for (size_t i = 0; i < have && have + i < order.size(); ++i) {
      if (order[i] == rank) strategy_.send_state(*communicator_, order[have + i]);
      if (order[have + i] != rank) continue;
      strategy_.receive_state(*communicator_, order[i], incarnation_ != 0);
      if (incarnation_ != 0) {
        log_line(fmt::format("caught up from step {} to {}", progress_.step, best.progress.step));
      }
      progress_ = best.progress;
      incarnation_ = best.incarnation;
    }
  }
  saved_step_ = best.saved_step;
}

std::vector<Share> Session::begin(size_t samples) {
  return strategy_.begin(*communicator_, samples);
}

Score Session::reduce(const Score& score) {
  const auto interval = std::chrono::seconds(config_.checkpoint.every_seconds);
  const bool time_to_save = config_.checkpoint.every_steps == 0 && communicator_->rank() == 0 &&
                            Clock::now() - last_save_ >= interval;
  vote(Vote::loss) = score.loss;
  vote(Vote::correct) = score.correct;
  vote(Vote::stop) = membership_.stop_requested() ? 1 : 0;
  vote(Vote::regroup) = membership_.regroup_requested() ? 1 : 0;
  vote(Vote::save) = time_to_save ? 1 : 0;
  vote(Vote::still_writing) = saver_.writing() ? 1 : 0;
  const comm::Ticket votes = communicator_->start(
      {.verb = comm::Verb::allreduce, .buffer = comm::Buffer::of(std::span(votes_))});
  strategy_.reduce();
  communicator_->wait(votes);
  if (!std::isfinite(vote(Vote::loss))) {
    throw InputError("the loss is not finite at step {}; try a lower train.optimizer.lr",
                     progress_.step + 1);
  }
  return {vote(Vote::loss), vote(Vote::correct)};
}

void Session::commit(uint64_t epoch, uint64_t offset) {
  fault_point("step.reduced");
  saver_.await_copy();
  strategy_.commit(++progress_.updates);
  ++progress_.step;
  progress_.epoch = epoch;
  progress_.offset = offset;
  const uint64_t every = config_.checkpoint.every_steps;
  owes_checkpoint_ |= agreed(Vote::save) || (every != 0 && progress_.step % every == 0);
}

void Session::keep_saving() {
  if (owes_checkpoint_ || !agreed(Vote::still_writing)) saver_.finish();
  if (!owes_checkpoint_) return;
  saver_.start(strategy_, progress_);
  owes_checkpoint_ = false;
  last_save_ = Clock::now();
}

void Session::save() {
  if (saver_.pending() != progress_.step) {
    saver_.finish();
    if (saved_step_ != progress_.step) saver_.start(strategy_, progress_);
  }
  if (!saver_.finish() || !saver_.published()) {
    throw Error("cannot write the checkpoint of step {} in {}", progress_.step,
                config_.checkpoint.dir);
  }
  communicator_->run({.verb = comm::Verb::barrier});
  saved_step_ = progress_.step;
}

}  // namespace sgang::engine
