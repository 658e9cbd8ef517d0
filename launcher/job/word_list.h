#pragma once

#include <string_view>

namespace sgang::spec {

// Whether `word` is in `list`, whose entries are separated by spaces. An entry that ends with "*"
// matches every word that starts with the rest of it.
bool is_one_of(std::string_view list, std::string_view word);

}  // namespace sgang::spec
