#pragma once

#include "launcher/supervisor/core/context.h"

namespace sgang::supervisor {

// What Slurm says of the job's own allocation. It asks seldom, and one question at a time, since
// slurmctld may take minutes to answer.
class SlurmWatch {
 public:
  explicit SlurmWatch(Context& context) : context_(context), next_query_(context.now.time) {}

  // Asks for an answer that is newer than this moment.
  void ask() { wanted_ = true; }
  // No question is under way or waiting to be asked.
  bool settled() const { return !asking_ && !wanted_; }
  const event::JobQueried& last_answer() const { return last_; }
  // The last answer shows that Slurm is taking the allocation away.
  bool preempting() const;

  void on(const event::JobQueried& answer);
  void tick();
  // True from `restart.grace` before the time limit, or a quarter of the limit if that is less.
  bool time_is_short() const { return time_is_short_; }

 private:
  Context& context_;
  event::JobQueried last_;
  bool asking_ = false;
  bool wanted_ = false;
  Time next_query_;
  std::optional<int64_t> warning_ms_;
  std::optional<Time> warning_passed_;
  bool time_is_short_ = false;
};

}  // namespace sgang::supervisor
