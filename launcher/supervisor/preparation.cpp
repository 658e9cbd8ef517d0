#include "launcher/supervisor/preparation.h"

#include "base/outage.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/parts.h"
#include "launcher/host/buckets.h"
#include "launcher/host/volumes.h"
#include "launcher/plan/task.h"

namespace sgang::supervisor {

void Preparation::resolve_directory() {
  if (directory_.empty()) {
    // The job's own `env` may need variables that only a task has.
    directory_ = plan::resolve_path(job_, job_.checkpoint.dir,
                                    plan::job_environment(job_, hooks_.environment()));
  }
  submission_.job.checkpoint.dir = spec::escape_variables(directory_);
  hooks_.set_checkpoint_directory(directory_);
}

// It may lie in a volume.
fs::path Preparation::real_directory() const {
  return host::host_path(job_, job_.roles.front(), directory_,
                         plan::job_environment(job_, hooks_.environment()));
}

void Preparation::make_directory(bool again) {
  resolve_directory();
  const fs::path real = real_directory();
  inbox_.post(event::CheckpointsFound{directory_, real});
  if (real.empty()) return;
  // Unless it is a bucket's copy, which comes later, it holds what the job is to resume from.
  if ((again || submission_.continues) && !host::has_buckets(job_)) await_directory(real);
  outlast_outage([&] { make_directories(real); });
}

std::optional<HookFailure> Preparation::prepare(bool again, const store::Ledger& ledger) {
  directory_ = ledger.checkpoint_dir;
  try {
    make_directory(again);
  } catch (const InputError&) {
    // It may need a variable that `setup` exports.
    if (!job_.has_setup()) throw;
  }
  if (auto failure = hooks_.set_up()) return failure;
  if (auto failure = hooks_.stage_in()) return failure;
  make_directory(again);
  if (ledger.had_checkpoints && holds_files() == false) {
    return HookFailure{
        fmt::format("this job had checkpoints in {}, but there are none there now; put them back "
                    "and submit again to go on, or submit with --fresh to start from nothing",
                    real_directory().native()),
        exit_bad_input};
  }
  try {
    if (!hooks_.interrupted()) outlast_outage([&] { take_up_checkpoints(again); });
  } catch (const InputError& error) {
    return HookFailure{error.what(), exit_bad_input};
  }
  return std::nullopt;
}

void Preparation::adopt(std::string directory) {
  directory_ = std::move(directory);
  adopted_ = !directory_.empty();
  if (adopted_) resolve_directory();
}

// Nothing if this host cannot tell. The engine looks for its own checkpoints.
std::optional<bool> Preparation::holds_files() const {
  const fs::path directory = job_.train || directory_.empty() ? "" : real_directory();
  if (std::error_code ignored; !fs::is_directory(directory, ignored)) return std::nullopt;
  return !provenance::is_empty(directory);
}

// False if this host cannot see the directory.
bool Preparation::open_history() {
  const fs::path directory = real_directory();
  if (directory.empty()) return false;
  store::Owner owner = record_.owner();
  if (owner.cluster.empty()) {
    owner.cluster = store::this_cluster();
    record_.save(owner);
  }
  continuation_.emplace(submission_, owner, directory, [this, directory] {
    return provenance::request_of(job_, plan::job_environment(job_, hooks_.environment()),
                                  record_.environment(), directory);
  });
  return true;
}

// It was checked at submission too, but the directory may have been out of sight, or changed since.
void Preparation::take_up_checkpoints(bool again) {
  if (!open_history()) return;
  if (submission_.fresh && !again && !continuation_->has_begun()) {
    const auto aside = continuation_->move_aside();
    hooks_.note(aside ? "moved the old checkpoints to " + aside->native()
                      : "--fresh found no checkpoints in " + real_directory().native());
  }
  for (std::string& line : continuation_->begin(again)) hooks_.note(std::move(line));
}

std::optional<HookFailure> Preparation::leave_checkpoints(bool succeeded, bool took_steps) {
  try {
    outlast_outage(
        [&] {
          if (continuation_ || (adopted_ && open_history()))
            continuation_->end(succeeded, took_steps);
        },
        succeeded ? longest_outage() : 0s);
  } catch (const InputError& error) {
    return HookFailure{error.what(), exit_bad_input};
  } catch (const std::exception& error) {
    // The result stands all the same.
    hooks_.note(fmt::format("cannot note what made the checkpoints: {}", error.what()));
  }
  return std::nullopt;
}

bool Preparation::remove_rescued_state() {
  try {
    const fs::path directory = directory_.empty() ? "" : real_directory();
    return !directory.empty() && fs::remove_all(directory / checkpoint::rescue_folder) > 0 &&
           checkpoint::Directory(directory).committed().empty();
  } catch (const std::exception& error) {
    hooks_.note(fmt::format("cannot remove the rescued state: {}", error.what()));
    return false;
  }
}

event::TornDown Preparation::tear_down(const action::TearDown& order, const store::Ledger& ledger) {
  event::TornDown done;
  const auto add = [&](std::optional<HookFailure> failure) {
    if (failure) done.failures.push_back(*std::move(failure));
  };
  try {
    // The job may have ended before it was prepared, and `teardown` is told the directory.
    if (directory_.empty()) {
      directory_ = ledger.checkpoint_dir;
      resolve_directory();
    }
    done.has_checkpoints = holds_files();
  } catch (const InputError&) {
    // It needs a variable that `setup` would have exported.
    done.has_checkpoints.reset();
  }
  if (order.state == store::State::Suspended) leave_checkpoints(false, order.took_steps);
  if (!store::has_ended(order.state)) return done;
  add(hooks_.tear_down(order.state, order.exit_code));
  add(leave_checkpoints(order.state == store::State::Succeeded && done.failures.empty(),
                        order.took_steps));
  // If it kept no state itself, what is there is that of another job which shares the directory.
  if (order.state == store::State::Succeeded && done.failures.empty() && order.kept_state)
    done.removed_checkpoints = remove_rescued_state();
  add(hooks_.stage_out());
  return done;
}

}  // namespace sgang::supervisor
