#pragma once

// The command line of `arena submit`, read as Arena reads it.

#include <deque>

#include "launcher/import/object.h"

namespace sgang::import {

struct ArenaFlag {
  std::string_view name;  // without its dashes
  std::string_view help;
  bool is_switch = false;
};
// Those that have an effect. Arena's others are accepted, to be warned about.
const std::vector<ArenaFlag>& arena_flags();
const Words& arena_kinds();
// The kind that a word such as "tf" stands for, or empty.
std::string arena_kind(std::string_view word);

class ArenaLine {
 public:
  // `words` has the kind, the flags and the command. `own` are the caller's flags, which it takes
  // before the line is translated. Throws InputError.
  ArenaLine(const Words& words, const std::vector<ArenaFlag>& own);

  const std::string& kind() const { return kind_; }
  const Node& command() const { return command_; }

  // The last value of a flag. An empty one counts as none.
  std::optional<Field> take(std::string_view flag);
  std::vector<Field> take_all(std::string_view flag);
  bool is_on(std::string_view flag);
  int count(std::string_view flag, int least, int most, int fallback);
  // Warns of each flag that is left, or refuses it if it is another kind's.
  void finish(Warnings& warnings) const;

 private:
  struct Given {
    std::string name;
    Node value;
    bool taken = false;
  };

  std::string kind_;
  Node command_;
  std::deque<Given> given_;
};

}  // namespace sgang::import
