#pragma once

#include <span>
// Keeps two live jobs from sharing a checkpoint directory.

#include "launcher/store/command_lock.h"
#include "launcher/store/record.h"

namespace sgang::cli {

// Whether two jobs of one project can be live in one directory. Two programs can, such as training
// and its evaluation, and with --resume any plain commands. Otherwise one would continue the other.
bool can_share_checkpoints(const spec::JobSpec& one, const spec::JobSpec& other, bool resume);

// Locks the checkpoint directories of these jobs, as far as they are known on this host.
void lock_checkpoints(store::CommandLock& lock, std::span<const spec::JobSpec> jobs);

// The jobs that have not ended, read once for any number of questions.
class DirectoryUsers {
 public:
  explicit DirectoryUsers(store::Owner owner);

  // For a job of the owner's: a message naming another active job with its checkpoint directory.
  std::optional<std::string> conflict_with(const spec::JobSpec& job, bool resume) const;

 private:
  struct Candidate {
    store::Record record;
    spec::JobSpec job;
  };
  store::Owner owner_;
  std::multimap<fs::path, Candidate> by_directory_;
};

}  // namespace sgang::cli
