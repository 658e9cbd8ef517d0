#pragma once

#include "launcher/yaml/node.h"

namespace sgang::yaml {

// Like parse(), for a file that must be JSON whatever its name.
Node parse_json_file(std::string_view bytes, const std::string& source);
// From text that is normalized.
Node tree_of_json(std::string text, const Location& file);

}  // namespace sgang::yaml
