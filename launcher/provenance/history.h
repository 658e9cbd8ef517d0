#pragma once

// The submissions that have made what a checkpoint directory holds. Beside sgang's own checkpoints
// this is a file among them. A program that writes its own may take any file there for one, so for
// that it is kept in the home.

#include "launcher/provenance/folder.h"
#include "launcher/provenance/request.h"
#include "launcher/store/record.h"

namespace sgang::provenance {

// A step of a batch script: its program, and its whole command.
using Stage = std::pair<std::string, std::string>;

struct Entry {
  std::string name;
  std::string record;  // its id; empty for a job that has none
  std::string cluster;
  std::string project;
  std::string directory;  // the folder's identity then
  int64_t started_ms = 0;
  Request request;
  std::string commit;
  std::string snapshot;
  std::string found;  // the fingerprint of what it began with
  std::optional<uint64_t> steps_before;
  bool takes_steps = false;
  bool other_command = false;
  // Its `request.code` is then without the files that it has written itself.
  bool ended = false;
  bool finished = false;
  std::string slurm_job;  // whose batch script it was in
  std::string requeues;   // that it had had
  // What its batch script had run before it. A stage that wrote nothing has no entry.
  std::set<Stage> earlier_stages;

  store::Owner owner() const { return {cluster, project}; }
};

// Oldest first.
using History = std::vector<Entry>;

History load_history(const Folder& folder);
// Rebuilds a missing history: from the directory that the checkpoints were copied or moved from, or
// else from the job records, leaving out the record `except`.
History recover_history(const Folder& folder, const Contents& contents, const std::string& except);
// Stores the history so that recover_history() finds it for a copy of the folder's present
// contents.
void remember_for_copies(const Folder& folder, History makers);

// Takes the records of the jobs that have run in one directory, oldest first, and drops those after
// the last one that wrote to it.
std::vector<store::Record> up_to_last_writer(std::vector<store::Record> records,
                                             const Contents& contents);

void save_history(const Folder& folder, const spec::JobSpec& job, const History& history);

// The entries that made `contents`: the history without the last entries that wrote nothing.
History makers_of(History history, const Contents& contents);

// These take a folder's identity.
History stored_history(const fs::path& directory);
// The job that last had it as its checkpoint directory, if any has.
std::optional<Entry> last_user_of(const fs::path& directory);
void forget_history(const fs::path& directory);
// For checkpoints that have been moved, with their owner's project or without it.
void move_history(const fs::path& from, const fs::path& to, const fs::path& old_project = {},
                  const fs::path& new_project = {});

}  // namespace sgang::provenance
