#pragma once

// The options of sbatch and srun that name a file or a folder.

#include <optional>

#include "launcher/job/expand.h"

namespace sgang::spec {

// `nodelist` and `exclude` are among them: a value with a slash is a file of names.
bool may_name_path(std::string_view option);
// Whether Slurm replaces %j and the like in its value.
bool has_patterns(std::string_view option);

// The option's value for Slurm: with its variables expanded, and starting at `directory` if it is a
// relative path. A % in those two is no pattern. Throws InputError.
std::string slurm_path(std::string_view option, std::string_view text, const std::string& directory,
                       const Environment& environment);
// The same for srun, whose streams may also be `all`, `none` or a task's number.
std::string srun_path(std::string_view option, std::string_view text, const std::string& directory,
                      const Environment& environment);

// The directory in which `output` or `error` would be made, unless that depends on a pattern.
std::optional<std::string> output_directory(std::string_view option, std::string_view path);

}  // namespace sgang::spec
