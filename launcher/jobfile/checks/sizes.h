#pragma once

// Linux starts no program with an argument or a variable of more than 128 KiB.

namespace sgang::spec {

struct JobFile;

// Refuses a job that has a longer one. A script is not counted: it is passed in parts.
void require_startable_sizes(const JobFile& file);

}  // namespace sgang::spec
