#pragma once

// The flags of `elasticdl train`, as the keys of a job.

#include <map>

#include "base/file.h"
#include "launcher/jobfile/overrides.h"

namespace sgang::import {

struct ElasticFlag {
  std::string_view name;  // with its dashes
  std::string_view help;
  bool is_switch = false;  // its value may be left out
};
const std::vector<ElasticFlag>& elasticdl_flags();
// Those that have no effect: each is warned about, or refused if it would change the training.
const std::vector<std::string>& idle_elasticdl_flags();

struct ElasticJob {
  std::vector<spec::Flag> keys;
  std::vector<std::string> warnings;
};
// Relative paths start at `directory`. Throws InputError, naming the flag.
ElasticJob translate_elasticdl(std::map<std::string, std::string> given, const fs::path& directory);

}  // namespace sgang::import
