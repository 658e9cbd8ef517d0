#pragma once

#include <functional>

#include "base/file.h"

namespace sgang::host {

struct SpareMemory {
  uint64_t available = UINT64_MAX;  // in bytes, with what the kernel would free from its caches
  uint64_t total = 0;
};

// Under the tightest limit on this process: the node's, or a cgroup's. Where no cgroup has one,
// Slurm may watch `own_limit` by itself, which counts unless it is 0.
SpareMemory spare_memory(uint64_t own_limit, const std::function<uint64_t()>& own_use,
                         const fs::path& root = "/");

// Pages that several processes share count once.
uint64_t memory_used_by(const std::vector<pid_t>& processes);

}  // namespace sgang::host
