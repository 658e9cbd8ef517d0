#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

#include "engine/capi/sgang.h"

inline void require(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u failed; the last error was: %s\n", where.file_name(), where.line(),
               sgang_error());
  std::_Exit(1);
}

inline int own_member() {
  const char* const text = std::getenv("SGANG_MEMBER");
  require(text != nullptr);
  return static_cast<int>(std::strtol(text, nullptr, 10));
}
