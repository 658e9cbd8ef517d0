#include "engine/capi/run.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/fault.h"
#include "base/text.h"
#include "engine/capi/resume.h"
#include "engine/checkpoint/export.h"
#include "engine/step/lost_checkpoints.h"

namespace sgang::capi {
namespace {

// A program that returns sooner saves its checkpoint in the usual way, with every rank's help.
constexpr Duration long_pause = 1s;

std::atomic<bool> stop_noted = false;

}  // namespace

Run::Run(Group& group, engine::Config& config, Program program)
    : Transaction(config, group.membership()),
      group_(group),
      settings_(config),
      program_(std::move(program)),
      metrics_(group.membership()),
      early_(saver_, [this] {
        return stop_noted || membership_.stop_requested() || comm::save_requested;
      }) {
  // Without a job there is no --resume to ask for.
  config = group.config().value_or(
      engine::Config{.checkpoint = {.dir = get_env("SGANG_CHECKPOINT_DIR").value_or("")},
                     .accept_changes = true,
                     .owner = random_hex(8)});
}

Run::~Run() {
  early_.flush();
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
  } else if (key.starts_with("file.") && checkpoint::is_export_name(name)) {
    settings_.files[name] = value;
  } else if (key == "checkpoint.dir") {
    config.checkpoint.dir = value.empty() ? "" : fs::absolute(value);
  } else if (key == "checkpoint.every") {
    config.checkpoint.every_steps = number(1'000'000'000'000);
  } else if (key == "program_checks_shapes") {
    if (value != "0" && value != "1")
      throw InputError("{} must be 0 or 1, not {}", key, quote(value));
    program_checks_shapes_ = value == "1";
  } else if (key == "shards") {
    config.train.shards = number(4096);
    config.train.reproducible = true;
  } else {
    throw InputError("a run has no key {}", quote(key));
  }
}

const std::string& Run::get(std::string_view key) {
  if (key == "accept_changes") return answer_ = config_.accept_changes ? "1" : "0";
  if (key == "checkpoint.dir") return answer_ = config_.checkpoint.dir;
  if (key == "incarnation") return answer_ = std::to_string(own_.incarnation);
  if (key == "source") return answer_ = source_;
  if (!key.starts_with("stored.")) throw InputError("a run has no key {}", quote(key));
  const auto found = stored_.find(std::string(key.substr(key.find('.') + 1)));
  return answer_ = found != stored_.end() ? found->second : "";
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
  if (half_entered_) throw InputError("the run has failed to take up its state");
  if (!joined_ || concluded_ || group_.dismissed())
    throw InputError("the run has {}", joined_ ? "ended" : "not been joined");
}

void Run::interrupted(const comm::Broken& broken) {
  if (!broken_)
    log_line(fmt::format("interrupted after step {}: {}", progress().step, broken.what()));
  broken_ = broken.what();
}

void Run::enter_generation() {
  try {
    enter(group_.communicator());
  } catch (const comm::Broken&) {
    throw;
  } catch (...) {
    half_entered_ = true;
    throw;
  }
}

sgang_status Run::regroup() {
  for (;;) {
    if (!membership_.supervised()) throw comm::Broken(std::nullopt, broken_.value_or(""));
    const std::string cause = std::exchange(broken_, std::nullopt).value_or("");
    const bool needed = group_.rejoin([&] { return leave_for_next(cause); });
    // Not sooner: that wait lasts as long as any other rank's evaluation.
    early_.cancel();
    if (!needed) return SGANG_DISMISSED;
    try {
      enter_generation();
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
  first_in_process_ = group_.declare();
  const sgang_status status = or_regroup([this] { return enter_generation(), SGANG_OK; });
  return status == SGANG_REGROUPED ? SGANG_OK : status;
}

sgang_status Run::begin() {
  require_running();
  reduced_ = false;
  return or_regroup([this] {
    if (stopping()) {
      metrics_.flush();
      if (saves()) save_now(Occasion::pause);
      if (communicator().rank() == 0) log_line(fmt::format("stopped at step {}", progress().step));
      conclude();
      return SGANG_STOPPED;
    }
    if (regrouping()) return SGANG_REGROUPED;
    if (saves() && saving_due()) {
      // Or the supervisor would take the checkpoint's step for the last one.
      if (saver_.pending()) metrics_.flush();
      keep_saving(agree_on_losses());
    }
    return SGANG_OK;
  });
}

bool Run::agree_on_losses() {
  bad_losses_ = {own_.bad_loss ? 1 : 0, bad_loss_after_pending_ ? 1 : 0};
  communicator().run({comm::Verb::allreduce, comm::Buffer::of(std::span(bad_losses_))});
  bad_loss_after_pending_ = false;
  if (bad_losses_[1] != 0 && saver_.pending()) {
    saver_.discard();
    own_.owes_checkpoint = true;
  }
  return bad_losses_[0] == 0;
}

void Run::save_now(Occasion occasion) {
  // A rank that is still evaluating holds this up, and the copy must be there until it comes.
  const bool good = agree_on_losses();
  early_.cancel();
  save(good ? occasion : Occasion::bad_loss);
}

void Run::reduce(Sum& sum, const std::optional<comm::Buffer>& shared) {
  require_running();
  reduced_ = false;
  bool voting = false;
  try {
    comm::Communicator& all = communicator();
    sum.require_complete();
    voting = true;
    const comm::Ticket votes = start_voting(0, 0, all.rank() == 0, true);
    std::optional<comm::Ticket> sharing;
    if (shared)
      sharing =
          all.start({.verb = comm::Verb::broadcast, .buffer = *shared, .stream = sum.stream()});
    sum.finish();
    if (sharing) all.wait(*sharing);
    finish_voting(votes);
    reduced_ = reduced_since_pause_ = true;
  } catch (const comm::Broken& broken) {
    interrupted(broken);
    throw;
  } catch (const std::exception& error) {
    // The votes are under way, so this rank's collectives no longer match the others'.
    if (voting && communicator().size() > 1) interrupted(comm::Broken(std::nullopt, error.what()));
    throw;
  }
}

void Run::commit(uint64_t samples, double loss, double lr) {
  if (!std::exchange(reduced_, false))
    throw InputError("a step is committed without being reduced");
  fault_point("step.reduced");
  early_.cancel();
  own_.bad_loss = !std::isfinite(loss);
  if (saver_.pending() == progress().step) bad_loss_after_pending_ = own_.bad_loss;
  checkpoint::Progress next = progress();
  next.updates = ++next.step;
  next.offset += samples;
  advance(next);
  metrics_.stepped(next.step, samples, loss, lr);
}

void Run::note_stop() { stop_noted = true; }

void Run::pause(bool in_step, uint64_t samples) {
  if (!joined_ || half_entered_) require_running();
  // The checkpoint of a step that is yet to be completed has all that there is to save.
  if (concluded_ || group_.dismissed() || progress().updates < progress().step) return;
  if (in_step && !reduced_)
    throw InputError("a pause in a step must come between its reduce and its commit");
  if (communicator().rank() != 0) return;
  metrics_.flush();
  if (!saves()) return;

  const auto began = Clock::now();
  const std::optional<Clock::time_point> was_due = early_.cancel();
  checkpoint::Progress at = progress();
  if (in_step) {
    ++at.step;
    at.offset += samples;
  }
  const checkpoint::Id id =
      saver_.id_at(at.step, in_step ? checkpoint::Phase::in_step : checkpoint::Phase::after_step);
  const auto covers = [&](const checkpoint::Id& other) {
    return other.step == id.step && other.phase >= id.phase;
  };
  if (own_.saved_step == id.step || covers(resumed_from_) || covers(early_.published())) return;

  engine::Saver::Contents contents = copy_share(paused_, 1, 0, engine::FrozenStore::Check::nothing);
  reduced_since_pause_ = false;
  early_.hold({.id = id,
               .progress = at,
               .contents = std::move(contents),
               .keep = own_.bad_loss ? engine::Saver::Keep::all : engine::Saver::Keep::previous,
               .paused = Clock::now() - began,
               .due = std::min(when_due(id), was_due.value_or(Clock::time_point::max()))});
}

Clock::time_point Run::when_due(const checkpoint::Id& id) const {
  const uint64_t saved_early = early_.published().step;
  if (own_.bad_loss || saved_early == id.step) return Clock::time_point::max();
  const bool due = own_.owes_checkpoint || saves_at(id.step) || saver_.pending() > saved_early;
  const Clock::time_point soonest = Clock::now() + long_pause;
  return due ? soonest : std::max(soonest, next_save_time());
}

sgang_status Run::complete() {
  require_running();
  // Before anything can break, so that the next generation too takes this rank's state.
  if (communicator().rank() == 0) own_.progress.updates = own_.progress.step;
  went_back_ = false;
  return or_regroup([this] {
    own_.stop = stopping() || membership_.stop_requested();
    exchange_summaries();
    catch_up();
    vote(Vote::stop) = own_.stop ? 1 : 0;
    return SGANG_OK;
  });
}

sgang_status Run::finish() {
  require_running();
  metrics_.flush();
  const uint64_t step = progress().step;
  const sgang_status status = or_regroup([this] {
    saves() ? save_now(Occasion::end) : communicator().run({.verb = comm::Verb::barrier});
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
  early_.flush();
  membership_.report(protocol::Concluded{});
}

void Run::fail(const std::string& reason) {
  if (std::exchange(failed_, true)) return;
  metrics_.flush();
  group_.report_failure(reason);
  // The state that was copied is the one that has led to this failure.
  if (reduced_since_pause_) early_.cancel();
  // What a reduce has shown, as a bad loss, every rank has seen.
  if (reduced_ && saver_.pending() && saver_.pending() < progress().step &&
      !bad_loss_after_pending_)
    saver_.finish_through_files();
}

void Run::describe(State& state) {
  state.describe();
  program_.save(state);
}

engine::Saver::Contents Run::contents() {
  return copy_share(saved_, communicator().size(), communicator().rank(),
                    engine::FrozenStore::Check::files_exist);
}

engine::Saver::Contents Run::copy_share(State& state, size_t parts, size_t index,
                                        engine::FrozenStore::Check check) {
  describe(state);
  engine::FrozenStore::Snapshot frozen;
  if (index == 0) {
    std::string staging;
    const auto source = [&](size_t i) { return state.read_frozen(i, staging); };
    frozen = saver_.frozen().take(state.frozen(), source, check);
  }
  // An infinity may be a mask's.
  const auto sound = [](const checkpoint::Slice& slice) {
    return !slice.tensor.name.starts_with(checkpoint::weights_prefix) ||
           std::ranges::none_of(slice.values, [](float value) { return std::isnan(value); });
  };
  return {.tensors = state.tensors(),
          .slices = state.gather_share(parts, index),
          .sound = sound,
          .layout = state.layout(),
          .frozen = std::move(frozen),
          .aliases = state.aliases()};
}

void Run::exchange_summaries() {
  summaries_.assign(communicator().size(), {});
  summaries_[communicator().rank()] = own_;
  communicator().run({comm::Verb::allgather, comm::Buffer::of(std::span(summaries_))});
}

bool Run::reconcile(comm::Communicator& communicator) {
  bad_loss_after_pending_ = false;
  own_.stop = membership_.stop_requested();
  exchange_summaries();
  went_back_ = std::ranges::none_of(summaries_, &engine::StateSummary::whole);
  if (went_back_) {
    if (communicator.rank() == 0) load_alone();
    exchange_summaries();
  }
  fault_point("join.compared");
  catch_up();
  fault_point("join.caught_up");
  metrics_.begin_generation(communicator.rank() == 0, config_.checkpoint.dir, progress().step);
  return went_back_;
}

void Run::catch_up() {
  // Even a rank that has just read a checkpoint asks the program, which may change what it loads.
  packed_ = false;
  engine::share_requests(summaries_, own_);
  engine::catch_up(communicator().rank(), summaries_, own_, std::bind_front(&Run::send_to, this),
                   std::bind_front(&Run::receive_from, this));
  passed_.release();
}

void Run::load(const char* source, checkpoint::Settings stored) {
  source_ = source;
  stored_ = std::move(stored);
  program_.load(passed_);
  source_.clear();
  stored_.clear();
}

void Run::load_alone() {
  if (saves()) {
    // What the job has saved may be in an earlier run's directory, unless the job names one for
    // all.
    if (first_in_process_ || group_.config())
      engine::require_checkpoints_not_lost(config_.checkpoint.dir, membership_);
    const auto take = [this](const checkpoint::Manifest& manifest) {
      own_.progress = manifest.progress;
      load("checkpoint", manifest.settings);
    };
    const Resume::Program program{std::bind_front(&Run::describe, this), take,
                                  program_checks_shapes_};
    const auto [incarnation, loaded] = Resume(group_, config_, passed_, program).run();
    own_.incarnation = incarnation;
    if (loaded) {
      const uint64_t step = progress().step;
      resumed_from_ = loaded->id;
      // Otherwise the program has more to do at this step, which a last checkpoint must hold.
      if (loaded->id.phase == checkpoint::Phase::regular && progress().updates == step)
        own_.saved_step = step;
      log_line(fmt::format("resumed from step {} ({})", step, loaded->path.native()));
      membership_.report(protocol::Resumed{step});
    }
  }
  own_.whole = true;
}

// An optimizer makes its tensors in its first step, so the receiver has to be told what they are.
void Run::send_to(int peer) {
  if (!std::exchange(packed_, true)) {
    describe(passed_);
    passed_.gather_all();
  }
  listing_ = checkpoint::encode_manifest(passed_.listing());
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
  passed_.describe(checkpoint::decode_manifest(listing_));
  passed_.make_room();
  receive(passed_.all());
  load("peer");
  packed_ = true;
}

}  // namespace sgang::capi
