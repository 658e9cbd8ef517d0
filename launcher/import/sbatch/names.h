#pragma once

// The variables that a piece of shell text speaks of. This looks at the text alone, so it also
// finds those in quotes, which an inner shell may expand.

#include <set>
#include <string>
#include <string_view>

namespace sgang::import::sbatch {

using NameSet = std::set<std::string, std::less<>>;

struct Names {
  NameSet expanded;  // as $NAME or ${NAME...}
  NameSet indexed;   // as ${NAME[...]}
  NameSet bare;      // with no "$": assigned, called, in arithmetic, or just a word

  void add(std::string_view text);
  bool has(std::string_view name) const { return expanded.contains(name) || bare.contains(name); }
};

Names names_in(std::string_view text);

bool is_name_part(char c);

// Those that `framework` sets, and which would replace the script's own.
bool is_rank_variable(std::string_view name);

}  // namespace sgang::import::sbatch
