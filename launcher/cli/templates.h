#pragma once

#include "base/file.h"

namespace sgang::cli {

// Copies all of these files, or throws InputError before any if one would be overwritten.
void copy_templates(const fs::path& source, const std::vector<std::string>& names,
                    const fs::path& directory);

}  // namespace sgang::cli
