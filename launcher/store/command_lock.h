#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace sgang::store {

// Makes commands that change the same job, or use the same checkpoint directory, run one after the
// other. Each name and directory stands for a byte of `commands.lock` in the home, and the locks
// are the kernel's: they need no space, reach across NFS, and end with their process.
//
// A command that has to wait says so on standard error. On a file system that has no locks, or a
// home that cannot be written to, nothing is locked.
class CommandLock {
 public:
  // Locks the jobs of these names, in any project. An array's name covers its tasks. A name may be
  // a full one, NAME/TIME, or the path of a record.
  explicit CommandLock(const std::vector<std::string>& names);
  // Waits for every other command, and keeps every other waiting.
  static CommandLock everything();

  // Directories are locked after names and in one call, so that no two commands wait for each
  // other.
  void lock_directories(const std::vector<fs::path>& directories);
  void lock_all_directories();

 private:
  void lock(off_t start, off_t length, bool exclusive, const std::string& what);

  Fd file_;
};

}  // namespace sgang::store
