#include "launcher/queue/state/fallback.h"

#include <csignal>

#include "base/clock.h"
#include "base/outage.h"
#include "base/text.h"
#include "launcher/process/signals.h"
#include "launcher/queue/record_access.h"
#include "launcher/rank/agent.h"
#include "launcher/slurm/client.h"

namespace sgang::rank {

void fall_back(const store::Record& record, bool joining) {
  process::Signals signals{SIGTERM};
  const spec::JobSpec job = outlast_outage([&] { return record.submission(); }).job;
  std::optional<queue::Fallback::Allocation> own;
  if (!joining) {
    const auto id = slurm::current_job();
    if (!id) return;
    own = {*id, to_number<int>(get_env("SLURM_RESTART_COUNT").value_or("")).value_or(0)};
  }
  queue::RecordAccess access(record);
  queue::Fallback fallback(access, job, own);
  const auto deadline = Clock::now() + queue::Fallback::patience(job);
  do {
    try {
      if (fallback.attempt()) return;
    } catch (const Error& error) {
      log_line(fmt::format("sgang: cannot requeue the job: {}", error.what()));
    }
  } while (signals.wait(poll_timeout(Clock::now() + queue::Fallback::interval(job))).empty() &&
           Clock::now() < deadline);
}

}  // namespace sgang::rank
