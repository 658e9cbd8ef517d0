#pragma once

// The sruns of a script.

#include <map>

#include "launcher/import/sbatch/values.h"

namespace sgang::import::sbatch {

// An option of sbatch or srun. The value may hold what Values could not settle.
struct Option {
  std::optional<std::string> value;
  Location where;

  std::string text() const { return value.value_or(""); }
};
using Options = std::map<std::string, Option>;  // by their long names

// Removes it from the options.
std::optional<Option> take(Options& options, const std::string& name);

struct Step {
  // One program and its options. srun takes several, with ":" between them.
  struct Part {
    Options options;
    std::string start;  // of the program's words, those that share a variable with srun's own
    size_t offset = 0;  // of the rest, in the script
    size_t end = 0;
    Words words;  // all of them, as Values gives them
  };

  const Statement* statement = nullptr;
  const Pipeline* line = nullptr;
  const ShellCommand* command = nullptr;
  size_t offset = 0;  // of the word srun
  std::vector<Part> parts;
  Words problems;  // what could not be read

  // As opposed to inside a loop, a condition or a function.
  bool is_at_top() const;
  // As opposed to `hostname`, `cp` and the like.
  bool runs_program() const;
};

// Those of the statement, at any depth, in the order written. `sgang run` counts as srun.
std::vector<Step> steps_in(const Statement& statement, const Script& script, Values& values);

}  // namespace sgang::import::sbatch
