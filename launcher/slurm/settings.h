#pragma once

#include <map>
#include <string>

#include "base/text.h"

namespace sgang::slurm {

// What slurm.conf and cgroup.conf say, by the names of `scontrol show config`.
struct Settings {
  std::map<std::string, std::string> values;

  // Empty if it is not set.
  std::string get(const std::string& name) const {
    const auto found = values.find(name);
    return found != values.end() ? found->second : "";
  }
  // `word` is in lower case, and may stand in any.
  bool has(const std::string& name, std::string_view word) const {
    return lower(get(name)).find(word) != std::string::npos;
  }
};

}  // namespace sgang::slurm
