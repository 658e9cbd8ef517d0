#pragma once

// Which of a script's statements become the job's `command`, and which stand before and after it.

#include "launcher/import/sbatch/step.h"

namespace sgang::import::sbatch {

using Statements = std::vector<const Statement*>;

struct Launch {
  Statements before;
  // The srun whose tasks are the ranks. Several if each starts a part of a heterogeneous job.
  std::vector<Step> steps;
  // With no srun: what the batch shell runs itself, to the script's end.
  Statements own;
  Statements after;

  // What stands before and behind the srun in its list, as in `cd x && srun y || exit`.
  std::string condition;
  std::string consequence;
  std::optional<int> retries;  // of the loop around it
  bool has_launcher = false;   // anywhere in the script
  bool step_has_launcher = false;
  std::map<const Statement*, Step> other_steps;  // the first of each other statement that has one
};

// Throws InputError if the script runs nothing.
Launch find_launch(Script& script, Values& values, bool heterogeneous);

// Whether it requeues the job, or submits the same script again.
bool requeues(const ShellCommand& command);

}  // namespace sgang::import::sbatch
