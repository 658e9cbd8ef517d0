#include "engine/capi/run.h"

#include <algorithm>
#include <cmath>

#include "base/fault.h"
#include "base/text.h"
#include "engine/checkpoint/reader.h"

namespace sgang::capi {

Run::Run(Group& group, engine::Config& config, Program program)
    : Transaction(config, group.membership()),
      group_(group),
      settings_(config),
      program_(std::move(program)),
      metrics_(group.membership()) {
  // Without a job there is no --resume to ask for.
  config = group.config().value_or(
      engine::Config{.checkpoint = {.dir = get_env("SGANG_CHECKPOINT_DIR").value_or("")},
                     .accept_changes = true,
                     .owner = random_hex(8)});
}

Run::~Run() {
  saver_.await_writing();
  // A peer may still be reading this rank's buffers.
  if (broken_) {
    group_.rejoin([this] { return membership_.leave(), nullptr; });
  }
}

void Run::set(std::string_view key, const std::string& value) {
  if (joined_) throw InputError("{} is set after the run has begun", quote(key));
  const auto number = [&](uint64_t most) {
    const auto parsed = to_number<uint64_t>(value);
    if (!parsed || *parsed == 0 || *parsed > most)
      throw InputError("{} must be a whole number from 1 to {}, not {}", key, most, quote(value));
    return *parsed;
  };
  if (!is_utf8(key) || !is_utf8(value)) throw InputError("{} must be UTF-8", quote(key));
  // Checked all the same, so that a script is as right or wrong in a job as alone.
  engine::Config ignored;
  engine::Config& config = group_.config() ? ignored : settings_;
  const std::string name(key.substr(key.find('.') + 1));
  if (key.starts_with("setting.")) {
    settings_.settings[name] = value;
  } else if (key.starts_with("file.") && fs::path(name).filename() == name) {
    settings_.files[name] = value;
  } else if (key == "checkpoint.dir") {
    config.checkpoint.dir = value.empty() ? "" : fs::absolute(value);
  } else if (key == "checkpoint.every") {
    config.checkpoint.every_steps = number(1'000'000'000'000);
  } else if (key == "shards") {
    config.train.shards = number(4096);
    config.train.reproducible = true;
  } else {
    throw InputError("a run has no key {}", quote(key));
  }
}

sgang_progress Run::where() const {
  const auto shards = static_cast<uint32_t>(config_.train.reproducible ? config_.train.shards : 0);
  return {progress().step, progress().epoch, progress().offset, shards, went_back_ ? 1U : 0U};
}

void Run::seek(uint64_t epoch, uint64_t offset) {
  own_.progress.epoch = epoch;
  own_.progress.offset = offset;
}

void Run::require_running() const {
  if (!joined_ || concluded_ || group_.dismissed())
    throw InputError("the run has {}", joined_ ? "ended" : "not been joined");
}

void Run::interrupted(const comm::Broken& broken) {
  if (!broken_)
    log_line(fmt::format("interrupted after step {}: {}", progress().step, broken.what()));
  broken_ = broken.what();
}

sgang_status Run::regroup() {
  for (;;) {
    if (!membership_.supervised()) throw comm::Broken(std::nullopt, broken_.value_or(""));
    const std::string cause = std::exchange(broken_, std::nullopt).value_or("");
    if (!group_.rejoin([&] { return leave_for_next(cause); })) return SGANG_DISMISSED;
    try {
      enter(group_.communicator());
      return SGANG_REGROUPED;
    } catch (const comm::Broken& broken) {
      interrupted(broken);
    }
  }
}

sgang_status Run::or_regroup(const std::function<sgang_status()>& work) {
  if (group_.broken()) interrupted(*group_.broken());
  try {
    if (const sgang_status status = broken_ ? SGANG_REGROUPED : work(); status != SGANG_REGROUPED)
      return status;
  } catch (const comm::Broken& broken) {
    interrupted(broken);
  }
  return regroup();
}

sgang_status Run::join() {
  if (std::exchange(joined_, true)) throw InputError("the run has been joined already");
  const sgang_status status = or_regroup([this] { return enter(group_.communicator()), SGANG_OK; });
  return status == SGANG_REGROUPED ? SGANG_OK : status;
}

sgang_status Run::begin() {
  require_running();
  reduced_ = false;
  return or_regroup([this] {
    if (stopping()) {
      metrics_.flush();
      if (saves()) save(Occasion::pause);
      if (communicator().rank() == 0) log_line(fmt::format("stopped at step {}", progress().step));
      conclude();
      return SGANG_STOPPED;
    }
    if (regrouping()) return SGANG_REGROUPED;
    if (saves()) keep_saving();
    return SGANG_OK;
  });
}

void Run::reduce(Sum& sum, const std::optional<comm::Buffer>& shared) {
  require_running();
  try {
    comm::Communicator& all = communicator();

    const comm::Ticket votes = start_voting(0, 0, all.rank() == 0, true);
    std::optional<comm::Ticket> sharing;
    if (shared)
      sharing =
          all.start({.verb = comm::Verb::broadcast, .buffer = *shared, .stream = sum.stream()});
    sum.finish();
    if (sharing) all.wait(*sharing);
    finish_voting(votes);
    reduced_ = true;
  } catch (const comm::Broken& broken) {
    interrupted(broken);
    throw;
  }
}

void Run::commit(uint64_t samples, double loss, double lr) {
  if (!std::exchange(reduced_, false))
    throw InputError("a step is committed without being reduced");
  fault_point("step.reduced");
  checkpoint::Progress next = progress();
  next.updates = ++next.step;
  next.offset += samples;
  advance(next);
  metrics_.stepped(next.step, samples, loss, lr);
}

sgang_status Run::finish() {
  require_running();
  metrics_.flush();
  const uint64_t step = progress().step;
  const sgang_status status = or_regroup([this] {
    saves() ? save(Occasion::end) : communicator().run({.verb = comm::Verb::barrier});
    return SGANG_OK;
  });
  if (status != SGANG_OK) return status;
  if (membership_.supervised() && communicator().rank() == 0)
    log_line(fmt::format("finished at step {}", step));
  conclude();
  return SGANG_OK;
}

void Run::conclude() {
  if (std::exchange(concluded_, true) || group_.dismissed()) return;
  metrics_.flush();
  membership_.report(protocol::Concluded{});
}

void Run::describe(State& state) {
  state.describe();
  program_.save(state);
}

engine::Saver::Contents Run::contents() {
  describe(saved_);
  // An infinity may be a mask's.
  const auto sound = [](const checkpoint::Slice& slice) {
    return !slice.tensor.name.starts_with(checkpoint::weights_prefix) ||
           std::ranges::none_of(slice.values, [](float value) { return std::isnan(value); });
  };
  return {.tensors = saved_.tensors(),
          .slices = saved_.gather_share(communicator().size(), communicator().rank()),
          .sound = sound,
          .layout = saved_.layout()};
}

void Run::exchange_standings() {
  standings_.assign(communicator().size(), {});
  standings_[communicator().rank()] = own_;
  communicator().run({comm::Verb::allgather, comm::Buffer::of(std::span(standings_))});
}

bool Run::reconcile(comm::Communicator& communicator) {
  packed_ = false;
  own_.stop = membership_.stop_requested();
  exchange_standings();
  went_back_ = std::ranges::none_of(standings_, &engine::Standing::whole);
  if (went_back_) {
    if (communicator.rank() == 0) load_alone();
    exchange_standings();
  }
  fault_point("join.compared");
  own_.owes_checkpoint = std::ranges::any_of(standings_, &engine::Standing::owes_checkpoint);
  own_.stop = std::ranges::any_of(standings_, &engine::Standing::stop);
  engine::catch_up(communicator.rank(), standings_, own_, std::bind_front(&Run::send_to, this),
                   std::bind_front(&Run::receive_from, this));
  passed_.release();
  fault_point("join.caught_up");
  metrics_.begin_generation(communicator.rank() == 0, config_.checkpoint.dir, progress().step);
  return went_back_;
}

void Run::load_alone() {
  if (saves()) {
    const checkpoint::Directory directory(config_.checkpoint.dir);
    describe(passed_);
    const std::vector<checkpoint::Tensor> wanted = passed_.tensors();
    const auto check = [&](const checkpoint::Entry& entry, const checkpoint::Manifest& manifest) {
      if (!config_.accept_changes)
        checkpoint::require_same_settings(entry.path, manifest.settings, config_.settings);
      checkpoint::require_same_weights(entry.path, manifest.tensors, wanted);
    };
    // Before the claim as well as after: a run that will be refused must not displace another.
    checkpoint::use_newest(directory.committed(), check);
    own_.incarnation = directory.claim(config_.owner, communicator().generation().number);
    checkpoint::use_newest(directory.committed(), [&](const auto& entry, const auto& manifest) {
      check(entry, manifest);
      passed_.describe(manifest.tensors);
      checkpoint::read_tensors(entry.path, manifest, passed_.make_room());
      program_.load(passed_);
      packed_ = true;
      own_.progress = manifest.progress;
      own_.saved_step = own_.progress.step;
      log_line(fmt::format("resumed from step {} ({})", own_.saved_step, entry.path.native()));
      membership_.report(protocol::Resumed{own_.saved_step});
    });
  }
  own_.whole = true;
}

// An optimizer makes its tensors in its first step, so the receiver has to be told what they are.
void Run::send_to(int peer) {
  if (!std::exchange(packed_, true)) {
    describe(passed_);
    passed_.gather_all();
  }
  listing_ = checkpoint::encode_manifest({.tensors = passed_.tensors()});
  listing_size_ = listing_.size();
  for (const comm::Buffer& buffer : {comm::Buffer::of(std::span(&listing_size_, 1)),
                                     comm::Buffer::of(std::span(listing_)), passed_.all()}) {
    communicator().run({.verb = comm::Verb::send, .buffer = buffer, .peer = peer});
  }
}

// The program's state is replaced only when all of the new one is here.
void Run::receive_from(int peer) {
  const auto receive = [&](const comm::Buffer& buffer) {
    communicator().run({.verb = comm::Verb::receive, .buffer = buffer, .peer = peer});
  };
  receive(comm::Buffer::of(std::span(&listing_size_, 1)));
  listing_.resize(listing_size_);
  receive(comm::Buffer::of(std::span(listing_)));
  passed_.describe(checkpoint::decode_manifest(listing_).tensors);
  passed_.make_room();
  receive(passed_.all());
  program_.load(passed_);
  packed_ = true;
}

}  // namespace sgang::capi
