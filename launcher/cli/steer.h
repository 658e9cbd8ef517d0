#pragma once

#include <string>

namespace sgang::cli {

// Cancels a job, or all the tasks of an array, and returns once it has ended. False if it had
// already.
bool end_job(const std::string& name);

}  // namespace sgang::cli
