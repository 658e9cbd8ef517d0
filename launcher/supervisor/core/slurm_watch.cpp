#include "launcher/supervisor/core/slurm_watch.h"

namespace sgang::supervisor {
namespace {

// An admin may change the time limit.
constexpr Duration query_interval = 10min;
// Slurm counts in whole seconds.
constexpr Duration clock_error = 2s;

}  // namespace

bool SlurmWatch::preempting() const {
  return last_.job &&
         (last_.job->preempted_ms || last_.job->restarts > context_.allocation.slurm_restarts);
}

void SlurmWatch::on(const event::JobQueried& answer) {
  const spec::JobSpec& job = context_.job;
  const Now now = context_.now;
  asking_ = false;
  last_ = answer;
  next_query_ = now.time + (answer.answered ? std::max<Duration>(query_interval, job.policy.poll)
                                            : job.policy.poll);
  if (!answer.answered) return;
  const std::optional<slurm::JobInfo>& info = answer.job;
  if (info && info->running()) context_.state.grace_began_ms = info->preempted_ms;
  warning_ms_.reset();
  warning_passed_.reset();
  if (!info || !info->time_left || !info->time_limit || !info->running()) return;
  const Duration left = *info->time_left;
  const Duration until_warning = left - std::min(job.restart.grace, *info->time_limit / 4);
  context_.status.time_limit_ms = now.unix_ms + left.count();
  warning_ms_ = now.unix_ms + until_warning.count();
  time_is_short_ |= until_warning <= clock_error;
}

void SlurmWatch::tick() {
  if (context_.state.stage != Stage::over && !time_is_short_) {
    // The limit may have been raised, or the job suspended, so Slurm is asked once more.
    if (warning_ms_ && !warning_passed_ && context_.reached_unix(*warning_ms_)) {
      warning_passed_ = context_.now.time;
      wanted_ |= !asking_;
    }
    // With slurmctld slow or down, go by what it said last.
    time_is_short_ = warning_passed_ && context_.reached(*warning_passed_ + clock_error);
    wanted_ |= !asking_ && context_.reached(next_query_);
  }
  if (asking_ || !std::exchange(wanted_, false)) return;
  asking_ = true;
  context_.act(action::QueryJob{});
}

}  // namespace sgang::supervisor
