#pragma once

// The long options of sbatch, by their names without dashes.

#include <string>
#include <string_view>
#include <vector>

namespace sgang::spec {

std::vector<std::string> sbatch_option_names();

// Whether it is one of sbatch's own, as opposed to one that a site's plugin adds.
bool is_sbatch_option(std::string_view name);
// Both are false for an option whose value may be left out, and for an unknown one.
bool takes_value(std::string_view name);
bool takes_no_value(std::string_view name);

}  // namespace sgang::spec
