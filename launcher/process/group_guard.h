#pragma once

#include "launcher/process/process.h"

namespace sgang::process {

// Has the kernel kill a process group when this object or this process ends, even by SIGKILL.
class GroupGuard {
 public:
  explicit GroupGuard(pid_t group);

 private:
  Pipe pipe_;
};

}  // namespace sgang::process
