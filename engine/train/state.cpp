#include "engine/train/state.h"

#include <algorithm>

#include "base/fault.h"
#include "base/outage.h"
#include "base/text.h"
#include "engine/checkpoint/reader.h"
#include "engine/pretrained/pretrained.h"
#include "engine/step/lost_checkpoints.h"
#include "engine/train/continuation.h"

namespace sgang::engine {
namespace {

void require_match(const Config& config, const Strategy* strategy, const fs::path& checkpoint,
                   const checkpoint::Manifest& manifest) {
  checkpoint::require_shards(checkpoint, manifest);
  require_continuable(config, checkpoint, manifest);
  if (strategy == nullptr) return;
  checkpoint::require_same_weights(checkpoint, manifest.tensors, strategy->portion().tensors());
}

std::vector<checkpoint::Entry> await_committed(const Config& config) {
  return outlast_outage([&] {
    std::vector<checkpoint::Entry> found = checkpoint::Directory(config.checkpoint.dir).committed();
    // It has been claimed, so it is there.
    require_reachable(config.checkpoint.dir);
    return found;
  });
}

std::string setting_of(const checkpoint::Settings& settings, const std::string& key) {
  const auto found = settings.find(key);
  return found != settings.end() ? found->second : "";
}

}  // namespace

void require_resumable(const Config& config, const Strategy* strategy) {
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

bool State::reconcile(comm::Communicator& communicator) {
  communicator_ = &communicator;
  if (!strategy_.enter(communicator)) own.whole = false;
  own.holds = strategy_.holds_state();
  own.stop = membership_.stop_requested();
  exchange_reports();
  bool went_back = !best().whole;
  if (strategy_.replicated() && went_back) {
    if (communicator.rank() == 0) load_alone();
    exchange_reports();
  }
  fault_point("join.compared");
  const std::vector<StateSummary> summaries(reports_.begin(), reports_.end());
  share_requests(summaries, own);
  if (strategy_.replicated()) {
    catch_up(communicator.rank(), summaries, own, std::bind_front(&State::send_to, this),
             std::bind_front(&State::receive_from, this));
  } else if (!carry_on()) {
    load_together();
    went_back = true;
  }
  fault_point("join.caught_up");
  return went_back;
}

void State::exchange_reports() {
  reports_.assign(communicator_->size(), {});
  reports_[communicator_->rank()] = own;
  communicator_->run({comm::Verb::allgather, comm::Buffer::of(std::span(reports_))});
}

State::Report State::best() const {
  return *std::ranges::max_element(reports_, {}, &Report::reach);
}

void State::send_to(int peer) {
  const cuda::Array<float>& storage = strategy_.portion().storage();
  communicator_->run({.verb = comm::Verb::send,
                      .buffer = strategy_.buffer(storage.data(), storage.size()),
                      .peer = peer});
}

// A state that is whole is kept until the new one is, at the cost of a second copy.
void State::receive_from(int peer) {
  cuda::Array<float>& storage = strategy_.portion().storage();
  float* const into = own.whole ? incoming_.reserve(storage.size()) : storage.data();
  communicator_->run({.verb = comm::Verb::receive,
                      .buffer = strategy_.buffer(into, storage.size()),
                      .peer = peer});
  if (own.whole) std::swap(storage, incoming_);
  incoming_.clear();
}

// With portions, all must be there. A server commits only when all have the step's gradient, so one
// that is a step behind can still take it.
bool State::carry_on() {
  const Report ahead = best();
  const uint64_t slack = config_.train.strategy == StrategyKind::ps ? 1 : 0;
  const auto missing = [&](const Report& report) {
    return report.holds && (!report.whole || report.progress.step + slack < ahead.progress.step);
  };
  if (!ahead.whole || std::ranges::any_of(reports_, missing)) return false;
  if (own.holds && own.progress.step < ahead.progress.step) {
    if (ahead.last_update.number != 0) strategy_.commit(ahead.last_update);
    log_line(fmt::format("caught up from step {} to {}", own.progress.step, ahead.progress.step));
  }
  own.progress = ahead.progress;
  own.last_update = ahead.last_update;
  own.incarnation = ahead.incarnation;
  own.saved_step = ahead.saved_step;
  return true;
}

uint64_t State::claim() const {
  const uint64_t known = std::ranges::max(reports_, {}, &Report::incarnation).incarnation;
  if (known != 0) return known;
  // Before the claim as well as after: a run that will be refused must not displace another.
  return outlast_outage([this] {
    require_resumable(config_, &strategy_);
    return checkpoint::Directory(config_.checkpoint.dir)
        .claim(config_.owner, communicator_->generation().number);
  });
}

void State::load_alone() {
  require_checkpoints_not_lost(config_.checkpoint.dir, membership_);
  const uint64_t incarnation = claim();
  const auto resume = [&](const checkpoint::Entry& entry, const checkpoint::Manifest& manifest) {
    read(entry.path, manifest, checkpoint::Reading::everything);
    announce(entry.path, manifest);
  };
  if (!checkpoint::use_newest(await_committed(config_), resume, checkpoint::await_manifest))
    start_afresh();
  own.incarnation = incarnation;
  own.whole = true;
}

// Rank 0 offers one checkpoint after another, until all have read their portions of the same.
void State::load_together() {
  const checkpoint::Directory directory(config_.checkpoint.dir);
  own.whole = own.owes_checkpoint = false;
  const auto offer = [&] {
    communicator_->run({comm::Verb::broadcast, comm::Buffer::of(std::span(&offer_, 1))});
  };
  // What is wrong with it, if any rank finds that something is.
  const auto read_offered = [&]() -> std::optional<std::string> {
    std::string damage = "another rank has found damage";
    const fs::path path = directory.path_of(offer_.id);
    try {
      read(path, checkpoint::await_manifest(path), checkpoint::Reading::what_is_wanted);
    } catch (const checkpoint::Damaged& error) {
      damage = error.what();
      offer_.damaged = 1;
      if (communicator_->rank() != 0) log_line(fmt::format("{}: {}", path.native(), damage));
    }
    communicator_->run({comm::Verb::allreduce, comm::Buffer::of(std::span(&offer_.damaged, 1))});
    return offer_.damaged != 0 ? std::optional(damage) : std::nullopt;
  };

  if (communicator_->rank() == 0) {
    require_checkpoints_not_lost(config_.checkpoint.dir, membership_);
    const uint64_t incarnation = claim();
    const auto propose = [&](const checkpoint::Entry& entry, const checkpoint::Manifest& manifest) {
      offer_ = {incarnation, entry.id, true};
      offer();
      if (const auto damage = read_offered()) throw checkpoint::Damaged("{}", *damage);
      announce(entry.path, manifest);
    };
    if (!checkpoint::use_newest(await_committed(config_), propose, checkpoint::await_manifest)) {
      offer_ = {incarnation};
      offer();
    }
  } else {
    for (offer(); offer_.found && read_offered();) offer();
  }
  if (!offer_.found) start_afresh();
  own.incarnation = offer_.incarnation;
  own.whole = own.holds;
}

void State::read(const fs::path& path, const checkpoint::Manifest& manifest,
                 checkpoint::Reading reading) {
  require_match(config_, &strategy_, path, manifest);
  strategy_.portion().load(config_.train.seed, [&](std::span<const checkpoint::Slice> slices) {
    outlast_outage([&] { checkpoint::read_tensors(path, manifest, slices, reading); });
  });
  own.progress = manifest.progress;
  own.saved_step = own.progress.step;
  // Another kind of optimizer finds none of its slots there, and starts from nothing.
  if (manifest.tensors != strategy_.portion().tensors()) own.progress.updates = 0;
  const auto changed = [&](const char* key) {
    return setting_of(manifest.settings, key) != setting_of(config_.settings, key);
  };
  const TrainConfig& train = config_.train;
  const bool was_scaled = setting_of(manifest.settings, "train.precision") == "fp16";
  if (!was_scaled || train.precision != Precision::fp16 || !train.loss_scale.dynamic ||
      changed("train.loss_scale.initial")) {
    own.progress.loss_scale = train.first_loss_scale();
  } else if (changed("train.loss_scale.least")) {
    own.progress.loss_scale = std::max(own.progress.loss_scale, train.loss_scale.least);
  }
}

void State::start_afresh() {
  strategy_.portion().load(config_.train.seed, [&](std::span<const checkpoint::Slice> slices) {
    const std::string& folder = config_.train.bert.pretrained;
    if (!folder.empty()) read_inputs({folder}, [&] { read_pretrained(folder, slices); });
  });
  const auto has_trained = [](const Report& report) { return report.progress.step > 0; };
  if (communicator_->rank() == 0 && std::ranges::any_of(reports_, has_trained)) {
    log_line("there is no checkpoint yet, so training starts again");
  }
  own.progress = {.loss_scale = config_.train.first_loss_scale()};
  own.saved_step = 0;
}

void State::announce(const fs::path& path, const checkpoint::Manifest& manifest) {
  log_line(fmt::format("resumed from step {} ({})", own.progress.step, path.native()));
  for (const std::string& line : changes_since(config_, manifest)) log_line(line);
  membership_.report(protocol::Resumed{own.progress.step});
}

}  // namespace sgang::engine
