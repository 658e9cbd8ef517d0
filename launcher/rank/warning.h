#pragma once

#include <poll.h>

#include <set>

#include "base/fd.h"
#include "launcher/rank/recipients.h"

namespace sgang::rank {

// Tells the processes below this one to save and exit, and looks after them while they do.
class Warning {
 public:
  // A program with no handler for `signal` gets SIGTERM if it has one for that.
  explicit Warning(int signal);

  // Call it often, and at once when one of interests() is ready.
  void follow();
  std::vector<pollfd> interests() const;
  // Whether that process has been stopped on purpose.
  bool holds(pid_t pid) const { return held_.contains(pid); }

 private:
  void hold_launchers();
  void warn_orphans();
  void end_bystanders();

  int signal_;
  Recipients recipients_;
  std::map<pid_t, Fd> worker_exits_;
  std::set<pid_t> held_;
};

}  // namespace sgang::rank
