#include "launcher/queue/state/inference.h"

#include <csignal>

#include "base/error.h"
#include "base/text.h"

namespace sgang::queue {
namespace {

using store::State;

// From writing a record to handing it to Slurm or a supervisor. sbatch may be slow to answer.
constexpr int64_t handover_ms = 60'000;

// From slurmstepd's "*** JOB 12 ON n1 CANCELLED AT 2030-01-31T23:59:59 DUE TO TIME LIMIT ***".
std::string printed_state(std::string_view text) {
  const size_t start = text.rfind("*** JOB ");
  if (start == std::string_view::npos) return "";
  const std::string line = lower(text.substr(start, text.find('\n', start) - start));
  const auto has = [&](const char* words) { return line.find(words) != std::string::npos; };
  if (has("time limit")) return "TIMEOUT";
  if (has("node failure")) return "NODE_FAIL";
  if (has("preemption")) return "PREEMPTED";
  return has("cancelled") && !has("requeue") ? "CANCELLED" : "";
}

std::string ended_by_slurm(const std::string& state) {
  static const std::map<std::string, std::string> meanings{
      {"TIMEOUT", "it reached its time limit"},
      {"OUT_OF_MEMORY", "it ran out of memory"},
      {"NODE_FAIL", "a node failed"},
      {"BOOT_FAIL", "a node did not boot"},
      {"PREEMPTED", "it was preempted, and not requeued"},
      {"DEADLINE", "it could not end by its deadline"},
      {"FAILED", "its batch script failed or was killed"}};
  const auto meaning = meanings.find(state);
  return fmt::format("Slurm ended the job as {}{}", state,
                     meaning == meanings.end() ? "" : ": " + meaning->second);
}

void infer_in_queue(store::Status& status, const store::Request& request,
                    const slurm::JobInfo& job) {
  if (request.cancel && job.state == "COMPLETING") {
    return status.settle(State::Cancelled, "cancelled", 128 + SIGTERM);
  }
  if (status.state == State::Suspended) return;
  // On a full disk only the request can be written, and the supervisor clears even that.
  const bool held_by_supervisor =
      status.state == State::Running || (status.state == State::Pending && job.restarts > 0);
  if (job.held() && !job.running() && (request.suspend || held_by_supervisor)) {
    return status.settle(State::Suspended, "suspended", exit_resumable);
  }
  if (status.state == State::Running) {
    status.settle(State::Restarting,
                  "its supervisor is silent, and Slurm has the job as " + job.state, std::nullopt);
  }
  if (job.state != "PENDING") return;
  status.slurm.waits_for = job.reason;
  status.slurm.expected_start_ms = job.start_ms;
  if (job.reason != "None") status.reason = job.reason;
}

// Whoever has written the status is about to hand the job over.
bool is_being_handed_over(const store::Status& status, const Evidence& evidence) {
  const bool by_resume_or_agent = evidence.claimed && status.state == State::Restarting;
  const bool by_submit = !evidence.batch_job && status.boot_id.empty();
  // Slurm may kill a supervisor whose request for a requeue is on its way.
  const bool by_supervisor =
      status.state == State::Restarting && status.ledger.decision && evidence.end &&
      (evidence.end->state == "TIMEOUT" || evidence.end->state == "PREEMPTED") &&
      !evidence.request.suspend;
  return (by_resume_or_agent || by_submit || by_supervisor) &&
         evidence.now_ms - status.last_change_ms() < handover_ms;
}

// An agent has claimed the batch job as that was ending, and has yet to write the status.
bool is_about_to_move(const Evidence& evidence) {
  return evidence.claimed && !evidence.request.cancel && !evidence.request.suspend &&
         evidence.end && evidence.end->state != "COMPLETED" && evidence.end->state != "CANCELLED" &&
         evidence.now_ms - evidence.end->end_ms < handover_ms;
}

void infer_ended(store::Status& status, const Evidence& evidence) {
  const bool never_started = status.ledger.supervisors == 0 && !evidence.output;
  const bool requeued = status.state == State::Restarting && status.ledger.decision;
  const bool was_waiting = evidence.batch_job && (never_started || requeued);
  std::string state = was_waiting ? "" : printed_state(evidence.output.value_or(""));
  if (evidence.end) {
    state = evidence.end->state;
    status.slurm.ended_ms = evidence.end->end_ms;
  }

  // On a full disk a `resume` that fails can put back only the request.
  const bool resume_failed = evidence.request.suspend && status.reason.starts_with("resumed");
  if (state == "COMPLETED") {
    status.settle(State::Succeeded, "as Slurm says: it could not write its record", 0);
  } else if ((state == "CANCELLED" && !resume_failed) || evidence.request.cancel) {
    status.settle(State::Cancelled, "cancelled", 128 + SIGTERM);
  } else if (evidence.request.suspend) {
    status.settle(State::Suspended, "suspended", exit_resumable);
  } else if (!state.empty()) {
    status.settle(State::Failed, ended_by_slurm(state), exit_failure);
  } else if (evidence.sandbox_ended) {
    status.settle(State::Failed, "its sandbox ended before it did", exit_failure);
  } else if (was_waiting) {
    // Slurm keeps no trace at all of an array's task that was cancelled while it waited.
    status.settle(State::Cancelled,
                  evidence.batch_job->task ? "cancelled" : "it left the queue as it waited",
                  128 + SIGTERM);
  } else {
    status.settle(State::Failed, "it was killed before it could say why", exit_failure);
  }
}

}  // namespace

bool is_settled(const store::Status& status, const store::Request& request) {
  // `cancel` may have found no room to write the status.
  return status.state == State::Suspended ? !request.cancel : store::has_ended(status.state);
}

void infer_state(store::Status& status, const Evidence& evidence) {
  if (!evidence.slurm_error.empty()) {
    status.slurm.error = evidence.slurm_error;
    status.reason = "as last stored, for Slurm cannot be asked: " + evidence.slurm_error;
  } else if (evidence.queued) {
    infer_in_queue(status, evidence.request, *evidence.queued);
  } else if (evidence.request.cancel || !is_being_handed_over(status, evidence)) {
    if (!is_about_to_move(evidence)) return infer_ended(status, evidence);
    status.settle(State::Restarting, "its supervisor is gone", std::nullopt);
  }
}

Evidence gather_evidence(JobAccess& job) {
  Evidence evidence{.batch_job = job.batch_job()};
  if (const auto id = evidence.batch_job) {
    auto info = job.query(*id);
    if (info && info->ended()) {
      evidence.end = {.state = info->state, .end_ms = info->end_ms.value_or(0)};
    } else {
      evidence.queued = std::move(info);
    }
    evidence.claimed = job.claimed(*id);
  }
  evidence.request = job.request();
  evidence.now_ms = job.now_ms();
  return evidence;
}

store::Status current_status(JobAccess& job) {
  const auto is_current = [&](const store::Status& status) {
    return is_settled(status, job.request()) || job.supervised(status);
  };
  for (store::Status before = job.status();;) {
    if (is_current(before)) return before;
    const Evidence evidence = gather_evidence(job);
    // The job may have started, ended or moved while Slurm was asked.
    store::Status status = job.status();
    if (status.last_change_ms() == before.last_change_ms() && status.state == before.state &&
        job.batch_job() == evidence.batch_job) {
      infer_state(status, evidence);
      return status;
    }
    before = std::move(status);
  }
}

}  // namespace sgang::queue
