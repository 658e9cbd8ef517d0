#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "comm/loader/loader.h"

namespace sgang::comm::loader {

struct Library {
  const char* name;
  const char* variable;  // whose value may be auto, site or bundled
  // The files to open, in order. The last is the library itself.
  std::vector<const char*> site;
  const char* bundled;
  // Returns the version of an open copy, or throws if it is too old.
  std::string (*check_version)(void* handle);
};

struct Choice {
  bool bundled = false;
  fs::path file;
};

// Opens one copy for good, and fills in the addresses. Throws if neither will do.
Choice choose(const Library& library, std::span<Import> imports);

// Throws if the library has no such function.
void* find_function(void* handle, const char* name);

}  // namespace sgang::comm::loader
