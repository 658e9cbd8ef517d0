#pragma once

#include <functional>
#include <memory>

#include "comm/core/schedule.h"

namespace sgang::comm {

struct UcxOptions {
  // A thread that moves operations along while the caller computes. Without one they advance only
  // in start(), poll() and wait().
  bool background_progress = false;
  // The same on every rank.
  Algorithm algorithm = Algorithm::by_size;
  // Ranks of one machine share memory only if this is the same too.
  std::string host;
  // After this long in a collective, `report` is told which ranks are missing. By default it logs.
  Duration stall_warning = 60s;
  std::function<void(const std::string&)> report;
};

// Sets the UCX_* variables that recovery depends on, unless the user has. Call it before starting
// threads, as with any change to the environment.
std::unique_ptr<Backend> make_ucx_backend(const UcxOptions& options);

}  // namespace sgang::comm
