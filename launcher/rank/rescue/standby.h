#pragma once

#include "launcher/job/job_spec.h"
#include "launcher/process/process.h"
#include "launcher/rank/rescue/connection.h"

namespace sgang::rank::rescue {

// A standby takes the place of the whole command, so that must be one Python program, perhaps under
// a launcher that the rank replaces.
bool allows_standby(const spec::JobSpec& job);

// The agent's end of launcher/rank/startup/_sgang_standby.py. Any thread may call it.
class Standby {
 public:
  Standby() = default;
  Standby(const Standby&) = delete;
  Standby& operator=(const Standby&) = delete;
  ~Standby() { end(); }

  // Neither is there one, nor has one been given up.
  bool is_wanted() const;
  bool is_importing() const;
  pid_t pid() const;
  // Takes the process that has called, and waits until it has done its imports. It was started by
  // the program of that `command`.
  void adopt(Connection caller, pid_t pid, const process::Command& command);
  // A child of this process, in a group of its own, which runs `command`. Nothing if none is ready.
  std::optional<pid_t> fork(const process::Command& command);
  // For good. False if there was none.
  bool end();

 private:
  mutable std::mutex mutex_;
  pid_t pid_ = 0;
  bool given_up_ = false;
  std::optional<Connection> ready_;
  process::Command command_;
};

}  // namespace sgang::rank::rescue
