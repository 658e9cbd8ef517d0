#include "launcher/cli/conflicts.h"

#include "launcher/provenance/code.h"
#include "launcher/provenance/folder.h"
#include "launcher/queue/observer.h"

namespace sgang::cli {

bool can_share_checkpoints(const spec::JobSpec& one, const spec::JobSpec& other, bool resume) {
  if (one.takes_steps() && other.takes_steps()) return false;
  const auto program = [](const spec::JobSpec& job) {
    return provenance::find_code(job, process::current_environment(), job.checkpoint.dir).program;
  };
  return resume || program(one) != program(other);
}

void lock_checkpoints(store::CommandLock& lock, std::span<const spec::JobSpec> jobs) {
  std::vector<fs::path> directories;
  for (const spec::JobSpec& job : jobs) {
    if (auto directory = provenance::checkpoint_directory(job)) {
      directories.push_back(*std::move(directory));
    }
  }
  lock.lock_directories(directories);
}

DirectoryUsers::DirectoryUsers(store::Owner owner) : owner_(std::move(owner)) {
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

std::optional<std::string> DirectoryUsers::conflict_with(const spec::JobSpec& job,
                                                         bool resume) const {
  const auto directory = provenance::checkpoint_directory(job);
  if (!directory) return std::nullopt;
  for (auto [at, end] = by_directory_.equal_range(*directory); at != end; ++at) {
    const auto& [record, other] = at->second;
    const store::Owner theirs = record.owner();
    const bool ours = theirs.same_as(owner_);
    if (ours && (record.name() == job.name || can_share_checkpoints(job, other, resume))) continue;
    if (!queue::is_active(record)) continue;
    return fmt::format("the job {}{} is using {}", record.name(),
                       ours ? "" : " of " + theirs.text(), directory->native());
  }
  return std::nullopt;
}

}  // namespace sgang::cli
