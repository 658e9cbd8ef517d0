#include "launcher/import/sbatch/names.h"

#include <cctype>

#include "launcher/job/expand.h"
#include "launcher/job/word_list.h"

namespace sgang::import::sbatch {

bool is_name_part(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

void Names::add(std::string_view text) {
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t start = at;
    while (at < text.size() && is_name_part(text[at])) ++at;
    const std::string_view name = text.substr(start, at - start);
    if (!spec::is_variable_name(name)) continue;
    const std::string_view before = text.substr(0, start);
    const bool braces =
        before.ends_with("${") || before.ends_with("${#") || before.ends_with("${!");
    (braces || before.ends_with('$') ? expanded : bare).emplace(name);
    if (braces && text.substr(at).starts_with('[')) indexed.emplace(name);
  }
}

Names names_in(std::string_view text) {
  Names names;
  names.add(text);
  return names;
}

bool is_rank_variable(std::string_view name) {
  return spec::is_one_of(
      "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK GROUP_WORLD_SIZE "
      "LOCAL_SIZE CROSS_RANK CROSS_SIZE",
      name);
}

}  // namespace sgang::import::sbatch
