#pragma once

#include <functional>

#include "launcher/store/record.h"

namespace sgang::cli {

// Watches the record until the job is at rest, or `enough` is true of it, and returns that status.
// It asks Slurm only while no supervisor runs, and at most twice a minute.
store::Status watch(const store::Record& record,
                    const std::function<bool(const store::Status&)>& enough);

// The same, printing the job's log as it grows, and on a terminal its progress under that.
store::Status follow(const store::Record& record);

}  // namespace sgang::cli
