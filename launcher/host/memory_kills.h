#pragma once

#include "base/file.h"

namespace sgang::host {

// Tells whether the kernel has killed for lack of memory since this was made.
class MemoryKills {
 public:
  explicit MemoryKills(const fs::path& root = "/");

  // `killed`: the program died of SIGKILL. Without a cgroup to count in, the whole node's count is
  // used, and says nothing about a program that ended in another way.
  bool explain(bool killed) const;

 private:
  uint64_t count() const;

  fs::path counter_;
  bool own_ = false;
  uint64_t before_ = 0;
};

}  // namespace sgang::host
