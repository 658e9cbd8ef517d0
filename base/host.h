#pragma once

#include <unistd.h>

#include <array>
#include <string>

#include "base/text.h"

namespace sgang {

inline std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

// The node's name in Slurm.
inline std::string node_name() { return get_env("SLURMD_NODENAME").value_or(host_name()); }

}  // namespace sgang
