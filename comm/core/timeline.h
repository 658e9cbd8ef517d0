#pragma once

#include "comm/core/communicator.h"

namespace sgang::comm {

// Writes each operation, each wait and each generation of this process to a file that Chrome's and
// Perfetto's trace viewers open, even if the process is killed.
std::unique_ptr<Backend> with_timeline(std::unique_ptr<Backend> backend, const std::string& path);

}  // namespace sgang::comm
