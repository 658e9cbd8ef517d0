#pragma once

// What a command's words say about what it starts.

#include <string>
#include <vector>

namespace sgang::spec {

// The index of the real program, such as `train` in `timeout 1h uv run train`. If there is none,
// the number of words.
size_t behind_wrappers(const std::vector<std::string>& words);
std::vector<std::string> without_wrappers(const std::vector<std::string>& words);

// The runs of letters, digits and "_".
std::vector<std::string> names_within(std::string text);

enum class Purpose : uint8_t {
  utility,  // scripts let these fail: a tool is missing, or another rank has done the same first
  snippet,  // as `python -c`, which is mostly a probe
  unknown,
  program,  // an interpreter with a script, a launcher, a path, a variable's command, a trainer
};
Purpose purpose_of(const std::vector<std::string>& words);

}  // namespace sgang::spec
