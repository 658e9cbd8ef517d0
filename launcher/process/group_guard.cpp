#include "launcher/process/group_guard.h"

#include <fcntl.h>

#include <csignal>

namespace sgang::process {

// When one end of a pipe closes, the kernel signals the owner of the other. Either may close first.
GroupGuard::GroupGuard(pid_t group) {
  for (const int end : {pipe_.read.get(), pipe_.write.get()}) {
    ::fcntl(end, F_SETOWN, -group);
    ::fcntl(end, F_SETSIG, SIGKILL);
    ::fcntl(end, F_SETFL, O_ASYNC);
  }
}

}  // namespace sgang::process
