#pragma once

// Enough for base/enum_names.h to compile. format() in core.h prints those enums itself.

#include "core.h"

namespace fmt {

using std::string_view;
struct format_context {};

template <typename Value>
struct formatter {
  void format(Value, format_context&) const {}
};

}  // namespace fmt
