#pragma once

#include <memory>

#include "comm/core/communicator.h"

namespace sgang::comm {

struct UcxOptions {
  // A thread that moves operations along while the caller computes. Without one they advance only
  // in start(), poll() and wait().
  bool background_progress = false;
};

// Sets the UCX_* variables that recovery depends on, unless the user has. Call it before starting
// threads, as with any change to the environment.
std::unique_ptr<Backend> make_ucx_backend(const UcxOptions& options);

}  // namespace sgang::comm
