#pragma once

// Enough of the environment that a job was submitted in to tell whether another is the same.

#include <map>
#include <string>
#include <vector>

#include "launcher/process/process.h"

namespace sgang::store {

struct EnvironmentDigests {
  // By name. Each is far too short to hold its value.
  std::map<std::string, std::string> variables;

  // Leaves out the variables of the login and of the allocation.
  static EnvironmentDigests of(const process::Environment& environment);
  // Such as "LR has another value", for each variable that `now` has otherwise.
  std::vector<std::string> differences(const EnvironmentDigests& now) const;
};

// Whether it is Slurm's or sgang's, and differs by nature between two allocations.
bool belongs_to_allocation(const std::string& variable);
bool is_named_like_a_secret(const std::string& variable);

}  // namespace sgang::store
