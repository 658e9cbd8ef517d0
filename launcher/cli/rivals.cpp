#include "launcher/cli/rivals.h"

#include "launcher/host/volumes.h"
#include "launcher/plan/task.h"
#include "launcher/store/queue.h"

namespace sgang::cli {

std::optional<fs::path> checkpoint_directory(const spec::JobSpec& job) {
  try {
    std::error_code ignored;
    const process::Environment environment = process::current_environment();
    spec::JobSpec unstaged = job;
    // So that two jobs' copies of one bucket count as the same.
    unstaged.stage = "/";
    const fs::path real =
        host::host_path(unstaged, job.roles.front(),
                        plan::resolve_path(job, job.checkpoint.dir, environment), environment);
    return real.empty() ? std::nullopt : std::optional(fs::weakly_canonical(real, ignored));
  } catch (const InputError&) {
    return std::nullopt;
  }
}

bool is_active(const store::Record& record) {
  const store::Status status = store::observe(record);
  if (status.state != store::State::Suspended) return !store::has_ended(status.state);
  const auto job = store::queued_job(record);
  return job && job->state == "PENDING";
}

std::optional<std::string> checkpoint_rival(const spec::JobSpec& job) {
  const auto directory = checkpoint_directory(job);
  if (!job.takes_steps() || !directory) return std::nullopt;
  for (const store::Record& record : store::Record::latest_of_each()) {
    try {
      if (record.name() == job.name || store::has_ended(record.status().state)) continue;
      const spec::JobSpec other = record.submission().job;
      if (!other.takes_steps() || checkpoint_directory(other) != directory) continue;
    } catch (const Error&) {
      continue;  // One unreadable record must not stop every submission.
    }
    if (is_active(record))
      return fmt::format("the job {} is using {}", record.name(), directory->native());
  }
  return std::nullopt;
}

}  // namespace sgang::cli
