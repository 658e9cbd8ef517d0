#pragma once

#include "base/file.h"

namespace sgang::host {

// A directory on this node for one allocation of a job: $SGANG_TMPDIR and what goes with it. The
// last process to leave removes it. One whose users were all killed is removed by a later job.
class Scratch {
 public:
  // `user` is a process that lives as long as it needs the directory.
  Scratch(const std::string& job, pid_t user);

  fs::path tmpdir() const { return path_ / "tmp"; }
  // Without `last` the files stay, for the ranks that will be started again.
  void leave(bool last) const;

 private:
  fs::path path_;
  fs::path mark_;
};

// The user's own directory on this node, for caches that outlive a job.
fs::path cache_directory();

// Closed to other users, and with it whatever is put inside. Those above it are made as usual.
void make_private_directory(const fs::path& path);

// As much of it as can be, also where its directories are read-only, as some of an image's are.
void remove_tree(const fs::path& path);

}  // namespace sgang::host
