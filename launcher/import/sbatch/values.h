#pragma once

// The values of a script's variables, as far as its text settles them. They are needed to read the
// options of srun, which are often in variables.

#include "launcher/import/sbatch/script.h"
#include "launcher/job/expand.h"

namespace sgang::import::sbatch {

// One of a word's expansions, and where it is in the script.
struct Expansion {
  size_t offset = 0;
  std::string_view text;
  bool quoted = false;
};
std::vector<Expansion> expansions_of(const Script& script, const ShellWord& word);

class Values {
 public:
  Values(const Script& script, spec::Environment from_slurm)
      : script_(script), known_(std::move(from_slurm)) {}

  // Notes what the statement assigns. Call it for each, in order.
  void follow(const Statement& statement);
  // The arguments that the word becomes. An expansion whose value is not known stays in them, in a
  // form that the functions below read.
  Words arguments(const ShellWord& word);
  // Of a NAME=VALUE word.
  std::string assigned(const ShellWord& word);
  // Whether some assignment gave it text that starts with a dash.
  bool may_hold_options(const std::string& name) const { return dashed_.contains(name); }

 private:
  std::string resolve(const ShellWord& word, bool splits);
  std::optional<std::string> value_of(std::string_view expansion);
  std::optional<int64_t> compute(std::string_view sum) const;

  const Script& script_;
  spec::Environment known_;
  std::set<std::string> dashed_;
  size_t budget_ = size_t{4} << 20;  // of text to substitute: each variable can double another
};

bool is_settled(std::string_view argument);
// An argument's parts: plain text, and between those each expansion that is not known.
Words pieces_of(std::string_view argument);
// A word for bash that gives the argument.
std::string as_shell_word(std::string_view argument);

}  // namespace sgang::import::sbatch
