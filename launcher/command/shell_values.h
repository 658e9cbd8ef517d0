#pragma once

// What a script's variables hold, as far as its text tells. A value that is not known stays as
// "${NAME}".

#include "launcher/command/shell_script.h"
#include "launcher/job/expand.h"

namespace sgang::spec {

// Whether Slurm, sgang or a launcher gives it a value for each job or rank.
bool describes_place(std::string_view variable);

class ShellValues {
 public:
  // With `complete`, a variable that is not in `values` is not set, unless it describes a place.
  ShellValues(Environment& values, bool complete) : values_(values), complete_(complete) {}

  // The words that one of `script` becomes.
  std::vector<std::string> expand(const ShellWord& word, std::string_view script);
  // For NAME=VALUE and NAME+=VALUE. Returns the name, or nothing for any other word.
  std::optional<std::string> assign(const ShellWord& word);
  void forget(const std::string& name) { values_[name] = "${" + name + "}"; }

  // $0, and the arguments if they are known.
  struct Arguments {
    std::string script;
    std::optional<std::vector<std::string>> words;
  };
  Arguments arguments;

 private:
  // `is_list` becomes true for "$@" and an array.
  std::string substitute(const ShellWord& word, bool& is_list);
  std::optional<std::string> value(std::string_view expansion, bool& is_list);
  std::optional<std::string> output_of(std::string_view script) const;

  Environment& values_;
  bool complete_;
  // So that variables made of variables cannot multiply the work.
  size_t allowance_ = size_t{1} << 20;
};

}  // namespace sgang::spec
