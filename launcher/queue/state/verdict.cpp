#include "launcher/queue/state/verdict.h"

#include <csignal>

#include "base/text.h"

namespace sgang::queue {
namespace {

using Action = Verdict::Action;
using Kind = Ending::Kind;
using store::State;

Verdict cancelled(const std::string& reason) { return {State::Cancelled, reason, 128 + SIGTERM}; }

Verdict continued(const std::string& reason, const Circumstances& circumstances, bool lost_nodes) {
  if (!circumstances.can_requeue) {
    return {State::Suspended, reason + "; run it again to continue", exit_resumable};
  }
  return {State::Restarting, reason, exit_resumable,
          lost_nodes || circumstances.must_move ? Action::resubmit : Action::requeue};
}

// For the endings that would come round again and again if nothing stopped them.
Verdict continued_within_limits(const Ending& ending, const spec::JobSpec& job,
                                const store::Status& status, const Circumstances& circumstances) {
  const store::Ledger& ledger = status.ledger;
  const bool lost_nodes = ending.kind == Kind::lost_nodes;
  Verdict verdict = continued(ending.reason, circumstances, lost_nodes);
  if (verdict.action == Action::none) return verdict;
  const bool takes_steps = job.train || ledger.takes_steps;
  if (takes_steps && !circumstances.false_start && ledger.step_at_requeue &&
      status.saved_step.value_or(0) <= ledger.step_at_requeue) {
    return {State::Failed, ending.reason + ", and it has made no progress since its last requeue"};
  }
  verdict.needs_progress = !circumstances.false_start;
  if (lost_nodes) return verdict;
  const int cap =
      job.restart.requeue.value_or(takes_steps ? job.policy.requeues.value_or(INT32_MAX) : 0);
  if (ledger.capped_requeues >= cap) {
    return {
        State::Failed,
        fmt::format("{}, and restart.requeue allows {}", ending.reason, counted(cap, "requeue")),
        exit_resumable};
  }
  verdict.counts_toward_cap = true;
  return verdict;
}

// Until a job's last process has gone, squeue shows scancel and preemption alike as COMPLETING. But
// when Slurm ends a job for preemption, it sets the time of preemption anew, with that of the end.
bool cancelled_in_grace(const slurm::JobInfo& job, std::optional<int64_t> grace_began_ms) {
  if (job.running() || !job.preempted_ms) return false;
  // The two are separate readings of a clock of whole seconds.
  return job.preempted_ms == grace_began_ms || job.end_ms > *job.preempted_ms + 1000;
}

}  // namespace

Ending after_steps(const store::Status& status, const std::string& failure) {
  if (status.step <= status.saved_step.value_or(0)) return {Kind::succeeded};
  return {Kind::failed,
          fmt::format("the program has ended with step {} unsaved: {}", status.step,
                      failure.empty() ? "call run.finish() on every rank before leaving the loop"
                                      : failure)};
}

Verdict judge(Ending ending, const spec::JobSpec& job, const store::Status& status,
              const Circumstances& circumstances) {
  // Whatever the ranks stopped for, Slurm may since have been told to end the job.
  if (const auto& slurm = circumstances.slurm) {
    // A preemption ends tasks or keeps them from starting, which looks like a failure or a lost
    // node.
    const bool explained =
        slurm->preempted_ms && (ending.doubtful || ending.kind == Kind::lost_nodes);
    if (!slurm->running() || explained) ending.kind = Kind::warned;
  }
  switch (ending.kind) {
    case Kind::succeeded:
      return {State::Succeeded, "", 0};
    case Kind::failed:
      return {State::Failed, ending.reason, ending.exit_code};
    case Kind::cancelled:
      return {State::Cancelled, ending.reason, ending.exit_code};
    case Kind::suspended:
      return {State::Suspended, ending.reason, exit_resumable,
              circumstances.can_requeue && !circumstances.must_move ? Action::hold : Action::none};
    case Kind::time_limit:
    case Kind::asked:
    case Kind::lost_nodes:
      return continued_within_limits(ending, job, status, circumstances);
    case Kind::warned:
    case Kind::restart:
      break;
  }

  // When in doubt the job stops, since scancel must never lead to a requeue.
  if (!circumstances.slurm) {
    return {State::Suspended, "told to stop, and Slurm cannot say why", exit_resumable};
  }
  const slurm::JobInfo& slurm = *circumstances.slurm;
  if (slurm.restarts > circumstances.slurm_restarts) {
    return {State::Restarting, "preempted or requeued by Slurm", exit_resumable};
  }
  if (slurm.state == "TIMEOUT" || slurm.reason == "TimeLimit") {
    return continued_within_limits({Kind::time_limit, "reached its time limit"}, job, status,
                                   circumstances);
  }
  if (slurm.state == "CANCELLED" || cancelled_in_grace(slurm, circumstances.grace_began_ms)) {
    return cancelled("cancelled");
  }
  if (slurm.preempted_ms) return continued("preempted", circumstances, false);
  if (!slurm.running()) return cancelled("cancelled");
  // By hand: `scancel --signal`, or kill.
  return {State::Suspended, ending.reason + "; run it again to continue", exit_resumable};
}

}  // namespace sgang::queue
