#pragma once

#include <string_view>

namespace sgang::spec {

// Whether a script may start a launcher more than once: two in a row, or one in a loop. One in each
// branch of an `if` or a `case` is once.
bool launches_again(std::string_view script);

}  // namespace sgang::spec
