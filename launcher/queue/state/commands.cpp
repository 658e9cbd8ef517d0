#include "launcher/queue/state/commands.h"

#include <algorithm>
#include <csignal>

#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/inference.h"
#include "launcher/queue/state/move.h"

namespace sgang::queue {
namespace {

using namespace std::chrono_literals;
using Milliseconds = std::chrono::milliseconds;
using store::State;

// How long Slurm may show a job as running with no supervisor, before `suspend` takes the batch
// host for dead. A supervisor that is starting writes its first heartbeat within this.
constexpr Milliseconds supervisor_start = 10s;

// Polls often at first, and then less and less.
class Wait {
 public:
  Wait(JobAccess& job, Milliseconds limit) : job_(job), limit_(limit), start_ms_(job.now_ms()) {}

  Milliseconds elapsed() const { return Milliseconds(job_.now_ms() - start_ms_); }
  // False once the time is up.
  bool pause() {
    if (elapsed() > limit_) return false;
    job_.pause(std::clamp<Milliseconds>(elapsed() / 16, 20ms, 1s));
    return true;
  }

 private:
  JobAccess& job_;
  Milliseconds limit_;
  int64_t start_ms_;
};

// As long as the ranks may take to save, and the job to tear down.
Milliseconds time_to_stop(const spec::JobSpec& spec) {
  return spec.restart.grace + 30s + (spec.teardown.empty() ? 0s : spec.teardown_timeout);
}

[[noreturn]] void fail_still_running(const spec::JobSpec& spec) {
  throw Error("{} has been told, but has not stopped yet", spec.name);
}

void require_not_ended(const spec::JobSpec& spec, const store::Status& status) {
  if (store::has_ended(status.state)) {
    throw InputError("{} has ended: {}", spec.name, store::name_of(status.state));
  }
}

// Only where no supervisor is writing the status.
void record_state(JobAccess& job, store::Status status, State state, const std::string& reason,
                  std::optional<int> exit_code) {
  status.settle(state, reason, exit_code);
  status.note(job.now_ms(), reason);
  status.boot_id.clear();
  status.ledger.stranded = false;
  job.save(status);
}

void cancel_batch_job(JobAccess& job) {
  // Slurm may have given the id to another job since.
  if (const auto id = job.batch_job(); id && job.query(*id)) job.cancel(*id);
}

// Suspends a job that Slurm still runs although its batch host is dead. False if an agent has
// claimed it.
bool suspend_abandoned(JobAccess& job, slurm::JobId id, const std::string& batch_host) {
  if (!job.claim(id)) return false;
  try {
    store::Status status = job.status();
    if (at_rest(status) || job.supervised(status)) {
      job.unclaim(id);
      return false;
    }
    if (!batch_host.empty()) status.ledger.lost_nodes[batch_host] = job.now_ms();
    record_state(job, std::move(status), State::Suspended, "suspended", exit_resumable);
  } catch (const Error&) {
    job.unclaim(id);
    // On a full disk a live supervisor writes no heartbeat, but does read the request.
    return false;
  }
  job.cancel(id);
  return true;
}

// The batch job that Slurm shows as running with no supervisor, and since when. Number 0 for none.
struct Silence {
  uint64_t slurm_job = 0;
  int64_t since_ms = 0;
};

// One look at a job that is to be suspended and has no supervisor. True if it is suspended now.
bool suspend_unsupervised(JobAccess& job, const spec::JobSpec& spec, Silence& silence,
                          bool& may_be_held) {
  Evidence evidence = gather_evidence(job);
  if (const auto& info = evidence.queued; info && !evidence.claimed) {
    const slurm::JobId id = evidence.batch_job.value();
    if (info->running()) {
      if (silence.slurm_job != id.number) silence = {id.number, evidence.now_ms};
      return Milliseconds(evidence.now_ms - silence.since_ms) >= supervisor_start &&
             suspend_abandoned(job, id, info->batch_host);
    }
    silence = {};
    if (!info->held()) {
      const bool waits = info->state == "PENDING";
      may_be_held = true;
      const auto failure = failure_of([&] { job.hold(id); });
      // A job that is completing may be about to end, or to wait again.
      if (failure && waits) {
        // A request that has timed out may have taken effect.
        may_be_held = job.query(id).value_or(slurm::JobInfo{}).held();
        if (!may_be_held) throw Error("{}", *failure);
      }
      // It may have started just before the hold.
      evidence = gather_evidence(job);
    }
  }
  store::Status status = job.status();
  if (at_rest(status) || job.supervised(status) || job.batch_job() != evidence.batch_job) {
    return false;
  }
  store::Status inferred = status;
  infer_state(inferred, evidence);
  require_not_ended(spec, inferred);
  if (inferred.state != State::Suspended) return false;
  // On a full disk the request says as much.
  failure_of([&] { record_state(job, status, State::Suspended, "suspended", exit_resumable); });
  return true;
}

void request_suspend(JobAccess& job, bool suspend) {
  store::Request request = job.request();
  if (std::exchange(request.suspend, suspend) != suspend) job.save(request);
}

}  // namespace

void clear_suspend_request(JobAccess& job, slurm::JobId id) {
  // Otherwise the request is for its successor.
  if (!job.claimed(id)) request_suspend(job, false);
}

std::optional<std::string> request_cancel(JobAccess& job) {
  return failure_of([&] {
    store::Request request = job.request();
    if (!std::exchange(request.cancel, true)) job.save(request);
  });
}

std::optional<std::string> record_cancelled(JobAccess& job) {
  return failure_of([&] {
    store::Status status = job.status();
    if (store::has_ended(status.state)) return;
    record_state(job, std::move(status), State::Cancelled, "cancelled", 128 + SIGTERM);
  });
}

Cancellation cancel(JobAccess& job, const spec::JobSpec& spec, bool supervisor_first) {
  const auto await_supervisor = [&] {
    for (Wait wait(job, time_to_stop(spec));;) {
      store::Status status = job.status();
      if (at_rest(status) || !job.supervised(status)) return status;
      if (!wait.pause()) fail_still_running(spec);
    }
  };
  const auto unrequested = request_cancel(job);
  if (job.supervised(job.status())) {
    bool slurm_told = false;
    if (unrequested) {
      // Nothing but its request reaches a job in the foreground.
      if (!job.batch_job()) throw Error("{}", *unrequested);
      cancel_batch_job(job);
      slurm_told = true;
    } else if (!supervisor_first) {
      // The supervisor ends the job without Slurm's help, if need be.
      slurm_told = !failure_of([&] { cancel_batch_job(job); });
    }
    // An agent that ends a job clears `boot_id`.
    if (const auto status = await_supervisor();
        store::has_ended(status.state) && !status.boot_id.empty()) {
      // Slurm may have requeued it meanwhile.
      if (!slurm_told) failure_of([&] { cancel_batch_job(job); });
      return {.by_supervisor = true};
    }
    // A supervisor that was suspending the job may have written over the request.
    request_cancel(job);
  }
  cancel_batch_job(job);
  // It may have started just now.
  await_supervisor();
  return {.unsaved = record_cancelled(job)};
}

void suspend(JobAccess& job, const spec::JobSpec& spec, const store::Status& seen) {
  require_not_ended(spec, seen);
  if (!seen.slurm.error.empty()) throw Error("{}", seen.slurm.error);
  const bool requested_before = job.request().suspend;
  request_suspend(job, true);

  Silence silence;
  Milliseconds next_query = 0ms;
  Milliseconds between_queries = 500ms;
  bool supervisor_told = false;
  bool may_be_held = false;
  Wait wait(job, time_to_stop(spec) + supervisor_start);
  do {
    const store::Status status = job.status();
    // Slurm had requeued it in its last moments, and would hold it for ever.
    if (may_be_held && store::has_ended(status.state)) failure_of([&] { cancel_batch_job(job); });
    require_not_ended(spec, status);
    if (status.state == State::Suspended) return;
    if (job.supervised(status)) {
      supervisor_told = true;
      silence = {};
    } else if (wait.elapsed() >= next_query) {
      try {
        if (suspend_unsupervised(job, spec, silence, may_be_held)) return;
      } catch (const Error&) {
        // Otherwise the job would suspend itself at its start, long after this command failed.
        if (!requested_before && !supervisor_told && !may_be_held && silence.slurm_job == 0)
          request_suspend(job, false);
        throw;
      }
      next_query = wait.elapsed() + between_queries;
      between_queries = std::min(2 * between_queries, supervisor_start / 2);
    }
  } while (wait.pause());
  fail_still_running(spec);
}

Resumption resume(JobAccess& job, const spec::JobSpec& spec, const store::Status& seen,
                  bool resubmit, const std::function<std::string(bool resubmits)>& check) {
  const auto require_suspended = [&](const store::Status& status) {
    if (status.state == State::Suspended) return;
    throw InputError("{} is not suspended: it is {}", spec.name, store::name_of(status.state));
  };
  require_suspended(seen);
  // That cancel could not reach Slurm, or could not write the status.
  if (job.request().cancel)
    throw InputError("{0} has been cancelled; `sgang cancel {0}` completes that", spec.name);
  // The supervisor records the suspension before it has Slurm hold the job.
  for (Wait wait(job, 30s); job.supervised(job.status()) && wait.pause();) continue;

  const auto old = job.batch_job();
  auto info = old ? job.query(*old) : std::nullopt;
  if (info && info->ended()) info.reset();
  const bool waits = info && !info->running() && (info->held() || info->state == "PENDING");
  const bool releases = waits && !resubmit && !job.claimed(old.value());
  const std::string remark = check(!releases);

  const bool claims = old && !releases && job.claim(*old);
  const store::Request request = job.request();
  std::optional<store::Status> replaced;
  try {
    // Meanwhile it may have been released by hand, or moved by its agents.
    const store::Status status = job.status();
    if (seen.last_change_ms() < status.last_change_ms()) require_suspended(status);
    if (status.ledger.stranded && !claims && info && info->running()) {
      throw InputError("{} is already moving to a new Slurm job", spec.name);
    }
    record_state(job, status, State::Restarting, remark.empty() ? "resumed" : "resumed; " + remark,
                 std::nullopt);
    replaced = status;
    job.save(store::Request{.replicas = request.replicas, .partition = request.partition});
    if (releases) {
      job.release(old.value());
      return {old.value()};
    }
    if (info && info->running()) job.cancel(old.value());
    Resumption resumed{submit_batch_job(job, status.ledger), true};
    // Only now, since a job that Slurm holds has the environment that it was submitted in.
    if (waits) resumed.warning = failure_of([&] { job.cancel(old.value()); });
    return resumed;
  } catch (const Error&) {
    if (replaced) {
      // If Slurm has acted after all, this stops the job again.
      failure_of([&] { request_suspend(job, true); });
      failure_of([&] {
        if (!job.supervised(job.status())) job.save(*replaced);
      });
    }
    if (claims) job.unclaim(*old);
    throw;
  }
}

void scale(JobAccess& job, const spec::JobSpec& spec, const store::Status& seen, int replicas,
           const std::string& partition) {
  require_not_ended(spec, seen);
  if (!spec.elastic()) {
    throw InputError("{} has a fixed size; only a job with replicas: {{min, max}} can be scaled",
                     spec.name);
  }
  if (const spec::Role& workers = spec.roles.front();
      replicas < workers.min_replicas || replicas > workers.max_replicas) {
    throw InputError("{} runs on {} to {} replicas, not {}", spec.name, workers.min_replicas,
                     workers.max_replicas, replicas);
  }
  store::Request request = job.request();
  request.replicas = replicas + spec.servers();
  request.partition = partition;
  job.save(request);
}

}  // namespace sgang::queue
