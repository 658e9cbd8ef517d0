#pragma once

#include <atomic>
#include <list>

#include "launcher/host/hook.h"
#include "launcher/host/scratch.h"
#include "launcher/store/output.h"
#include "launcher/store/record.h"
#include "launcher/supervisor/inbox.h"

namespace sgang::supervisor {

// Runs the job's `setup`, staging and `teardown` on the supervisor's host, with their output in its
// log. What they leave running in the background ends with this. Each of them blocks, and posts
// HookNews.
class Hooks {
 public:
  // `number` counts the job's supervisors, and names the logs. `exports` is the keeper's file for
  // what `setup` has exported.
  Hooks(const spec::JobSpec& job, store::Record record, uint64_t number, bool echo, Fd exports,
        Inbox& inbox);
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;
  ~Hooks();

  // Before a series of hooks, while none is running.
  void reset(int restarts);
  void set_checkpoint_directory(std::string directory) { checkpoints_ = std::move(directory); }
  // Ends the one that is running, or else the next. From any thread.
  void interrupt() { interrupted_ = true; }
  bool interrupted() const { return interrupted_; }
  void note(std::string text) { inbox_.post(event::HookNews{.note = std::move(text)}); }

  // Runs it unless an earlier supervisor of this allocation has.
  std::optional<HookFailure> set_up();
  std::optional<HookFailure> tear_down(store::State state, int exit_code);
  // Fetches images and buckets; and when the job has ended, copies its changes back.
  std::optional<HookFailure> stage_in();
  std::optional<HookFailure> stage_out();
  // The ranks of this node then leave their files for `teardown`.
  void keep_scratch();

  // This process's, with what `setup` exported. Not while set_up() runs.
  process::Environment environment() const;
  // The job's `srun`, with its paths expanded. Not while set_up() runs. Throws InputError.
  spec::SlurmOptions srun_options() const;

 private:
  process::Environment hook_environment();
  std::optional<HookFailure> stage(const std::string& step);
  std::optional<HookFailure> run(const std::string& name, process::Command command,
                                 Clock::time_point deadline = Clock::time_point::max());

  const spec::JobSpec& job_;
  store::Record record_;
  uint64_t number_;
  bool echo_;
  Fd kept_exports_;
  Inbox& inbox_;
  std::string exports_;
  std::string checkpoints_;
  int restarts_ = 0;
  std::atomic<bool> interrupted_ = false;
  std::optional<host::Scratch> scratch_;
  std::vector<pid_t> groups_;
  std::list<store::Output> outputs_;
};

}  // namespace sgang::supervisor
