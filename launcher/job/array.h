#pragma once

// A job array is one job for each index.

#include "launcher/job/job_spec.h"

namespace sgang::spec {

inline constexpr size_t most_array_tasks = 10'000;

// Of a value of --array, in order. None if it is malformed or past the limit.
std::vector<uint32_t> array_indexes(std::string_view value);

// NAME_INDEX, with a checkpoint directory of its own.
JobSpec array_task(JobSpec job, uint32_t index);

}  // namespace sgang::spec
