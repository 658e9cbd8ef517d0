#pragma once

#include <map>
#include <string>
#include <string_view>

namespace sgang::web {

// The files of assets/, by name. CMake writes the definition.
const std::map<std::string, std::string_view>& assets();

}  // namespace sgang::web
