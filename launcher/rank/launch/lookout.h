#pragma once

// A launcher can get past both the start-up hook and the stand-ins: an mpirun that a Python program
// starts by its full path, say. The agent looks for one among the rank's processes.

#include "base/clock.h"
#include "launcher/rank/launch/context.h"

namespace sgang::rank {

class Lookout {
 public:
  // For a rank whose program has this environment.
  Lookout(const process::Environment& environment, Clock::time_point now);

  // Why the job must not go on, if such a launcher is starting ranks that another rank's starts
  // too. It looks often at first, and then seldom.
  std::optional<std::string> check(Clock::time_point now);

 private:
  std::optional<LaunchContext> context_;  // nothing where there is no need to look
  Duration interval_ = 100ms;
  Clock::time_point next_;
};

}  // namespace sgang::rank
