#pragma once

// A job array is one job for each index.

#include "launcher/job/job_spec.h"

namespace sgang::spec {

inline constexpr size_t most_array_tasks = 10'000;

// The indexes that a value of --array names, in order. Empty if it is malformed or names too many.
std::vector<uint32_t> array_indexes(std::string_view value);

// NAME_INDEX, with a checkpoint directory of its own.
JobSpec array_task(JobSpec job, uint32_t index);

}  // namespace sgang::spec
