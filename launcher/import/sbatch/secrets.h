#pragma once

// A job's record holds its keys' values and `command` is an argument of bash, so a token that is
// written in a script would be seen in more places than before. It is taken out first.

#include <map>
#include <string>
#include <string_view>

namespace sgang::import::sbatch {

struct Redacted {
  std::string text;                      // with ${NAME} for each secret, on the same lines
  std::map<std::string, int> variables;  // those names, and the first line of each
};

Redacted without_secrets(std::string_view script);

}  // namespace sgang::import::sbatch
