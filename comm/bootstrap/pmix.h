#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sgang::comm {

// This process's rank, if a launcher with PMIx started it.
std::optional<int> pmix_rank();

// Gives every rank all ranks' values, in rank order. It has finalized PMIx when it returns, since
// Slurm kills the whole step when a task dies before that.
std::vector<std::string> pmix_allgather(const std::string& value);

}  // namespace sgang::comm
