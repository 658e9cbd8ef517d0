#pragma once

// Tells which files of a directory have changed since an earlier time, on any node that shares it.
// A link to a file counts as that file.

#include <string>
#include <vector>

#include "base/file.h"

namespace sgang::host {

// Their paths from `directory`.
std::vector<std::string> files_below(const fs::path& directory);

// Reads each of `files`, and writes to `inventory` what they are like now.
void write_inventory(const fs::path& inventory, const fs::path& directory,
                     const std::vector<std::string>& files);

// Those that are new, or have another content or time of modification.
std::vector<std::string> changed_files(const fs::path& inventory, const fs::path& directory);

}  // namespace sgang::host
