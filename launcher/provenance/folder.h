#pragma once

// A checkpoint directory, whether sgang or the program writes what is in it.

#include <set>

#include "base/file.h"
#include "launcher/job/job_spec.h"

namespace sgang::provenance {

// Resolves the links in the part of the path that exists, and drops a final slash.
fs::path without_links(const fs::path& path);

// The job's checkpoint directory as a path on the host. All copies of one bucket give the same
// path. Nothing if only the nodes can know it.
std::optional<fs::path> checkpoint_directory(const spec::JobSpec& job);

// The file in which a directory of sgang's own checkpoints says what made them.
inline constexpr const char* history_name = "sgang-provenance.json";

// Whether it holds nothing, apart from that file and the rescued state that no script asked for.
bool is_empty(const fs::path& directory);
// Where --fresh has put what a plain command had in it.
std::vector<fs::path> moved_aside_from(const fs::path& directory);

struct Contents {
  // Changes whenever a checkpoint is written. Empty if there is none to continue from.
  std::string fingerprint;
  std::optional<uint64_t> step;  // of the newest, if it is sgang's
  int64_t written_ms = 0;        // when the newest was
};

class Folder {
 public:
  // The job's directory, which is at `path` on this host.
  Folder(const spec::JobSpec& job, fs::path path);

  const fs::path& path() const { return path_; }
  // As checkpoint_directory() gives it.
  const fs::path& identity() const { return identity_; }

  Contents contents() const;
  // The same for a copy of a program's own checkpoints, wherever that is.
  std::string portable_fingerprint() const;
  // Throws InputError where the checkpoints cannot be told from what must stay.
  void require_movable() const;
  // The identities of the folders inside it whose files move_aside() would take.
  std::set<fs::path> folders_to_move() const;
  // Leaves no checkpoint in it, and deletes nothing. Returns where they are now, if there were any.
  std::optional<fs::path> move_aside() const;

 private:
  bool is_sgangs() const;
  std::optional<fs::path> move_files_aside() const;
  bool holds_project() const;

  const spec::JobSpec& job_;
  fs::path path_;
  fs::path identity_;
};

}  // namespace sgang::provenance
