#include "launcher/queue/state/fallback.h"

#include <csignal>

#include "base/text.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/inference.h"
#include "launcher/queue/state/move.h"
#include "launcher/queue/state/restart_limit.h"

namespace sgang::queue {
namespace {

using store::State;

// For an answer from Slurm.
constexpr int64_t stale_after_ms = 500;
constexpr std::string_view lost_batch_host = "lost its batch host ";

// An agent has counted this failure already, and then could not submit.
bool move_was_announced(const store::Status& status, slurm::JobId id) {
  return status.state == State::Restarting && status.reason.starts_with(lost_batch_host) &&
         !status.slurm_jobs.empty() && status.slurm_jobs.back() == id.number;
}

// A claim, too, makes a supervisor exit with an error. Slurm gives the time in whole seconds.
bool ended_by_itself(const slurm::JobInfo& job, int64_t claimed_ms) {
  return job.state == "COMPLETED" ||
         (job.state == "FAILED" && job.end_ms && *job.end_ms + 1000 <= claimed_ms);
}

}  // namespace

bool Fallback::attempt() {
  const store::Status status = job_.status();
  const auto id = job_.batch_job();
  if (!id) return true;
  const bool stopped = store::has_ended(status.state) ||
                       (status.state == State::Suspended && !status.ledger.stranded);
  if (own_ && (stopped || own_->id != *id)) {
    // With no batch script, the old job would hold its nodes until the time limit.
    if (job_.claimed(own_->id)) job_.cancel(own_->id);
    return true;
  }
  // A joining job cannot tell by its own id whether the job has moved on already.
  if (!own_ && (stopped || (status.state == State::Restarting && !move_was_announced(status, *id))))
    return true;
  if (!is_abandoned(status) || job_.claimed(*id)) return false;
  outlast_programs(status);

  const int64_t asked_ms = job_.now_ms();
  const auto info = job_.query(*id);
  if (!info || !info->running() || (own_ && info->restarts > own_->restarts)) return true;
  // Slurm may have been slow to answer, and a claim silences a supervisor that has come back.
  const store::Status abandoned = job_.status();
  if (!is_abandoned(abandoned) || !job_.claim(*id)) return false;
  try {
    // A supervisor that cannot write its heartbeat may have ended the job meanwhile.
    const int64_t claimed_ms = job_.now_ms();
    if (claimed_ms - asked_ms > stale_after_ms &&
        ended_by_itself(job_.query(*id).value_or(*info), claimed_ms)) {
      job_.unclaim(*id);
      return true;
    }
    // Or the batch job has ended, and the user has resumed the job since.
    const store::Status latest = job_.status();
    const bool resumed = latest.reason.starts_with("resumed") &&
                         latest.last_change_ms() > abandoned.last_change_ms();
    if (resumed || job_.batch_job() != id) return true;
    take_over(latest, info->batch_host);
  } catch (const Error&) {
    job_.unclaim(*id);
    throw;
  }
  own_ = {*id, info->restarts};
  job_.cancel(*id);
  return true;
}

// The other agents' leases may run out later than this one's, and a command gets time to end.
void Fallback::outlast_programs(const store::Status& status) {
  if (spec_.train) return;
  const spec::Restart& restart = spec_.restart;
  const int64_t beat_ms = restart.beat_interval().count();
  const int64_t lapsed_ms = std::max(
      began_ms_, std::min(status.heartbeat_ms, job_.now_ms()) + beat_ms + restart.lease().count());
  const int64_t ended_ms = lapsed_ms + beat_ms + spec::Restart::time_to_terminate.count();
  if (const int64_t left_ms = ended_ms - job_.now_ms(); left_ms > 0)
    job_.pause(std::chrono::milliseconds(left_ms));
}

// An agent that is itself cut off also loses its supervisor, so the record decides who is gone.
bool Fallback::is_abandoned(const store::Status& status) {
  if (status.state == State::Suspended) return status.ledger.stranded;
  const std::chrono::milliseconds silent_for(job_.now_ms() - status.heartbeat_ms);
  return !store::has_ended(status.state) && silent_for > spec_.restart.silence;
}

void Fallback::take_over(store::Status status, const std::string& batch_host) {
  store::Ledger& ledger = status.ledger;
  // A stranded supervisor has counted its failure, and left a healthy batch host.
  const bool stranded = status.state == State::Suspended && ledger.stranded;
  // The supervisor has recorded the end after all.
  if (at_rest(status) && !stranded) return;
  const bool announced = move_was_announced(status, job_.batch_job().value());
  if (!stranded && !announced) ledger.lost_nodes[batch_host] = job_.now_ms();
  const std::string reason = fmt::format("{}{}", lost_batch_host, batch_host);

  const store::Request request = job_.request();
  if (request.cancel) {
    // On a full disk the request says as much.
    failure_of([&] { announce(status, State::Cancelled, "cancelled"); });
    return;
  }
  if (request.suspend) return announce(status, State::Suspended, reason);
  if (!announced) {
    if (!stranded) ++ledger.failures;
    if (spec_.slurm_option("no-requeue") != nullptr ||
        !(stranded || may_restart(spec_.restart.policy, ledger.failures, spec_.restart.max))) {
      return announce(status, State::Failed, reason);
    }
    announce(status, State::Restarting, reason);
  }
  replace_batch_job(job_, job_.batch_job().value(), ledger);
}

void Fallback::announce(store::Status& status, State state, const std::string& reason) {
  std::optional<int> exit_code;
  if (state == State::Cancelled) exit_code = 128 + SIGTERM;
  if (state == State::Suspended) exit_code = exit_resumable;
  if (state == State::Failed) exit_code = exit_failure;
  const std::string word = exit_code ? lower(store::name_of(state)) : "requeued";
  const std::string line = word == reason ? word : word + ": " + reason;
  status.settle(state, reason, exit_code);
  status.note(job_.now_ms(), line);
  status.boot_id.clear();
  status.ledger.stranded = false;
  job_.log(++status.ledger.supervisors, line);
  job_.save(status);
}

}  // namespace sgang::queue
