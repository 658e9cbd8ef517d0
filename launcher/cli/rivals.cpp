#include "launcher/cli/rivals.h"

#include "launcher/provenance/code.h"
#include "launcher/provenance/folder.h"
#include "launcher/store/queue.h"

namespace sgang::cli {

bool is_active(const store::Record& record) {
  const store::Status status = store::observe(record);
  if (status.state != store::State::Suspended) return !store::has_ended(status.state);
  // Before Slurm is asked, since the supervisor clears the request once the job is held.
  const bool to_be_held = record.request().value_or(store::Request{}).suspend;
  const auto job = store::queued_job(record);
  return job && (job->state == "PENDING" || job->held() || (to_be_held && !job->ended()));
}

bool can_share_checkpoints(const spec::JobSpec& one, const spec::JobSpec& other, bool resume) {
  if (one.takes_steps() && other.takes_steps()) return false;
  const auto program = [](const spec::JobSpec& job) {
    return provenance::find_code(job, process::current_environment(), job.checkpoint.dir).program;
  };
  return resume || program(one) != program(other);
}

Rivals::Rivals(store::Owner owner) : owner_(std::move(owner)) {
  for (const store::Record& record : store::Record::latest_of_each()) {
    try {
      if (store::has_ended(record.status().state)) continue;
      const spec::JobSpec job = record.submission().job;
      if (const auto directory = provenance::checkpoint_directory(job)) {
        by_directory_.emplace(*directory, Candidate{record, job});
      }
    } catch (const Error&) {
      continue;  // One unreadable record must not stop every submission.
    }
  }
}

std::optional<std::string> Rivals::of(const spec::JobSpec& job, bool resume) const {
  const auto directory = provenance::checkpoint_directory(job);
  if (!directory) return std::nullopt;
  for (auto [at, end] = by_directory_.equal_range(*directory); at != end; ++at) {
    const auto& [record, other] = at->second;
    const store::Owner theirs = record.owner();
    const bool ours = theirs.same_as(owner_);
    if (ours && (record.name() == job.name || can_share_checkpoints(job, other, resume))) continue;
    if (!is_active(record)) continue;
    return fmt::format("the job {}{} is using {}", record.name(),
                       ours ? "" : " of " + theirs.text(), directory->native());
  }
  return std::nullopt;
}

}  // namespace sgang::cli
