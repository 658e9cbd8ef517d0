#include "launcher/job/word_list.h"

#include <algorithm>

namespace sgang::spec {

bool is_one_of(std::string_view list, std::string_view word) {
  while (!list.empty()) {
    const std::string_view entry = list.substr(0, list.find(' '));
    const bool matches =
        entry.ends_with('*') ? word.starts_with(entry.substr(0, entry.size() - 1)) : word == entry;
    if (matches && !entry.empty()) return true;
    list.remove_prefix(std::min(entry.size() + 1, list.size()));
  }
  return false;
}

}  // namespace sgang::spec
