#include <csignal>

#include "base/clock.h"
#include "base/text.h"
#include "launcher/process/signals.h"
#include "launcher/rank/agent.h"
#include "launcher/store/logs.h"
#include "launcher/store/queue.h"

namespace sgang::rank {
namespace {

using store::State;

// An agent that is itself cut off also loses the lease, so the record decides who is gone.
bool abandoned(const store::Status& status, const spec::JobSpec& job) {
  if (status.state == State::Suspended) return status.ledger.stranded;
  return !store::has_ended(status.state) &&
         unix_ms() - status.heartbeat_ms > Duration(job.restart.silence).count();
}

// True when there is no more to do.
bool try_rescue(const store::Record& record, const spec::JobSpec& job, bool guest) {
  const store::Origin origin = record.origin();
  store::Status status = record.status();
  const auto batch_job = store::batch_job(origin);
  if (!batch_job || store::has_ended(status.state)) return true;
  const slurm::JobId own = *batch_job;
  // A joining job cannot tell by its own id whether the job has moved on already.
  if (guest ? status.state == State::Restarting : own != slurm::current_job()) return true;
  if (!abandoned(status, job) || fs::exists(record.succession(own.number))) return false;
  const auto info = slurm::query(own);
  if (!info || !info->running()) return true;

  const bool may_continue = job.slurm_option("no-requeue") == nullptr &&
                            job.restart.policy != spec::RestartPolicy::never &&
                            ++status.ledger.strikes <= job.restart.max;
  const std::string reason = "lost its batch host " + info->batch_host;
  const auto announce = [&] {
    status.settle(may_continue ? State::Restarting : State::Failed, reason,
                  may_continue ? std::nullopt : std::optional(exit_failure));
    const std::string line = (may_continue ? "requeued: " : "failed: ") + reason;
    status.note(unix_ms(), line);
    status.boot_id.clear();
    replace_file(store::log_path(record, "sgang", ++status.ledger.supervisors),
                 store::stamp_line(line), Durability::cached);
    record.save(status);
  };
  if (!may_continue) {
    announce();
  } else if (!store::succeed(record, own, {info->batch_host}, announce)) {
    return false;
  }
  // Without its script the job would otherwise hold its nodes until the time limit.
  slurm::cancel(own);
  return true;
}

}  // namespace

void rescue(const store::Record& record, const spec::JobSpec& job, bool guest) {
  process::Signals signals{SIGTERM};
  const auto deadline = Clock::now() + 3 * job.restart.silence + 30s;
  do {
    try {
      if (try_rescue(record, job, guest)) return;
    } catch (const Error& error) {
      log_line(fmt::format("sgang: cannot requeue the job: {}", error.what()));
    }
  } while (signals.wait(poll_timeout(Clock::now() + job.restart.silence / 2 + 500ms)).empty() &&
           Clock::now() < deadline);
}

}  // namespace sgang::rank
