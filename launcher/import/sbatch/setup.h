#pragma once

// The statements before a script's launch. Each stays in `setup`, unless a key of its own does the
// same at that point.

#include "launcher/import/sbatch/handover.h"
#include "launcher/import/sbatch/launch.h"
#include "launcher/import/sbatch/resources.h"

namespace sgang::import::sbatch {

// Each of these takes the statements that it places out of `before`.

// `module` lines at the top.
void place_modules(Statements& before, Node& job, const Script& script);
// The lines that give PyTorch its address and ranks, if each task is one of its processes.
void place_framework(Launch& launch, const Resources& step, Values& values, Node& job,
                     Script& script);
// An srun that copies files to each node.
void place_node_setup(Launch& launch, const Resources& allocation, Node& job, Handover& handover,
                      Script& script);
// Exports of plain text that nothing else in `setup` can use.
void place_env(Statements& before, Node& job, Handover& handover, const Script& script);
// Returns a line for the start of `setup`, or nothing.
std::string place_workdir(Statements& before, const std::optional<Option>& chdir, Node& job,
                          Handover& handover, Script& script);

}  // namespace sgang::import::sbatch
