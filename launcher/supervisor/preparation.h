#pragma once

#include "launcher/provenance/continuation.h"
#include "launcher/supervisor/hooks.h"

namespace sgang::supervisor {

// The work on the supervisor's host before the ranks start and after they end: the hooks, and the
// checkpoint directory with its history. Its calls block, so they run in the background, one after
// the other. They post what they find, and what they are doing.
class Preparation {
 public:
  // The job's checkpoint.dir is replaced by the directory that it resolves to.
  Preparation(spec::Submission& submission, store::Record record, Hooks& hooks, Inbox& inbox)
      : submission_(submission),
        job_(submission.job),
        record_(std::move(record)),
        hooks_(hooks),
        inbox_(inbox) {}

  std::optional<HookFailure> prepare(bool again, const store::Ledger& ledger);
  // For a supervisor that takes over after that. It touches no file.
  void adopt(std::string directory);
  event::TornDown tear_down(const action::TearDown& order, const store::Ledger& ledger);

 private:
  void resolve_directory();
  void make_directory(bool again);
  fs::path real_directory() const;
  std::optional<bool> holds_files() const;
  bool open_history();
  // True if it has left no checkpoint.
  bool remove_rescued_state();
  void take_up_checkpoints(bool again);
  std::optional<HookFailure> leave_checkpoints(bool succeeded, bool took_steps);

  spec::Submission& submission_;
  const spec::JobSpec& job_;
  store::Record record_;
  Hooks& hooks_;
  Inbox& inbox_;
  std::string directory_;  // as the ranks see it
  bool adopted_ = false;
  std::optional<provenance::Continuation> continuation_;
};

}  // namespace sgang::supervisor
