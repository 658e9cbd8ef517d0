#pragma once

// Linux starts no program with an argument or a variable of more than 128 KiB.

#include <cstddef>

namespace sgang::spec {

struct JobFile;

inline constexpr size_t longest_argument = (size_t{128} << 10) - 1;

// Refuses a job that has such a one. A script is not counted: it is passed in parts.
void require_startable_sizes(const JobFile& file);

}  // namespace sgang::spec
