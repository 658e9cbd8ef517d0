#pragma once

// Gives each component of the allocation the program that the script runs there.

#include "launcher/import/sbatch/launch.h"
#include "launcher/import/sbatch/resources.h"

namespace sgang::import::sbatch {

struct Role {
  std::string name;
  size_t component = 0;
  Resources resources;
  // Null for what the batch shell runs itself.
  const Step* step = nullptr;
  const Step::Part* program = nullptr;
};

struct Roles {
  std::vector<Role> roles;  // at least one
  Options srun;             // those of srun's options that are left
};

Roles roles_of(const Launch& launch, const std::vector<Resources>& allocation, Script& script);

// Puts `roles` and `gpu_request`. What is left of the header is then in its first component.
void place_roles(const Roles& roles, std::vector<Options>& header, Node& job, Script& script);

}  // namespace sgang::import::sbatch
