#pragma once

#include "launcher/store/observer.h"

namespace sgang::cli {

// Cancels those that have not ended, and returns once they have. False if there were none.
bool end_jobs(std::vector<store::Observed> jobs);

}  // namespace sgang::cli
