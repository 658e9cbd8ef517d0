#pragma once

#include "launcher/spec/job_file.h"

namespace sgang::spec {

// Warnings about what is valid, and seldom meant: mostly habits carried over from a batch script.
std::vector<std::string> find_slips(const JobFile& file);

}  // namespace sgang::spec
