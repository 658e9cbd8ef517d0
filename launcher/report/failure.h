#pragma once

#include "launcher/queue/observer.h"

namespace sgang::report {

struct Failure {
  // The first rank to fail, or "setup" or "teardown". Empty where the job was ended from outside.
  std::string source;
  std::string node;
  std::string out_of_memory;  // "host", "gpu" or empty
  // The source's own. Without one, those of the whole job, each with its source before it.
  std::vector<std::string> last_lines;
};

// Nothing unless the job has failed.
std::optional<Failure> failure_of(const queue::Observed& job);

}  // namespace sgang::report
