#pragma once

// What --role and --rank name. These throw InputError, with what there is to choose from.

#include "launcher/job/job_spec.h"

namespace sgang::cli {

const spec::Role& role_named(const spec::JobSpec& job, const std::string& role);

// "worker-1", from that itself, or from a number: the rank's among all, or its index in `role` if
// there is one. `others` are further names to accept.
std::string rank_named(const spec::JobSpec& job, const std::string& role, const std::string& rank,
                       std::vector<std::string> others = {});

}  // namespace sgang::cli
