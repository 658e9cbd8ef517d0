#pragma once

// People write paths and arguments as they would for a shell, and no shell sees them. What can be
// given a shell's meaning gets it here, as ${VAR}, and the rest is refused. This is done once, to
// the text that was typed: a stored job has no syntax but that of expand().

#include "base/file.h"
#include "launcher/job/expand.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {

// Turns $VAR into ${VAR} and ~ into the home. Refuses $(...), a pattern that matches files, and an
// operator such as "&&", except in text that starts with `literal_mark`. Then calls
// expand_option_paths().
void apply_shell_expansion(yaml::Node& job, const fs::path& directory,
                           const Environment& environment);
// The same for a site file's `home` and `volumes`, whose variables are those of any user.
void apply_shell_expansion_to_site(yaml::Node& site, const fs::path& directory);

// For another tool's job, whose text means what it says: marks what the above would change.
void keep_literal(yaml::Node& job, const fs::path& directory);
// The items of a command list for words that a shell has expanded already.
std::vector<std::string> literal_words(const std::vector<std::string>& words);

}  // namespace sgang::spec
