#include "comm/loader/choice.h"

#include <dlfcn.h>
#include <link.h>

#include <memory>

#include "base/error.h"
#include "base/text.h"

namespace sgang::comm::loader {
namespace {

struct Close {
  void operator()(void* handle) const { ::dlclose(handle); }
};
using Handle = std::unique_ptr<void, Close>;

fs::path file_of(void* handle) {
  const link_map* map = nullptr;
  ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return fs::path(map->l_name).lexically_normal();
}

struct Copy {
  fs::path file;
  std::string version;
};

// A copy that does not fit is closed again.
Copy open_copy(const Library& library, std::span<const char* const> files,
               std::span<Import> imports) {
  std::vector<Handle> handles;
  // Local, so that a program's own copy does not bind to it. Lazy, since UCX's libraries call each
  // other.
  for (const char* file : files) handles.emplace_back(::dlopen(file, RTLD_LAZY | RTLD_LOCAL));
  void* const last = handles.back().get();
  if (last == nullptr) throw Error("{}", ::dlerror());

  Copy copy{.file = file_of(last)};
  try {
    copy.version = library.check_version(last);
    for (Import& import : imports) import.address = find_function(last, import.name);
  } catch (const Error& error) {
    throw Error("{} {}", copy.file.native(), error.what());
  }
  for (Handle& handle : handles) std::ignore = handle.release();
  return copy;
}

Choice announce(const Library& library, const Copy& copy, bool bundled, const std::string& why) {
  if (get_env("SGANG_LOG_LIBRARIES")) {
    log_line(fmt::format("sgang: using {} {} {}, {}{}", bundled ? "the bundled" : "the site's",
                         library.name, copy.version, copy.file.native(), why));
  }
  return {.bundled = bundled, .file = copy.file};
}

}  // namespace

void* find_function(void* handle, const char* name) {
  void* const function = ::dlsym(handle, name);
  if (function == nullptr) throw Error("has no {}", name);
  return function;
}

Choice choose(const Library& library, std::span<Import> imports) {
  const std::string wanted = get_env(library.variable).value_or("auto");
  if (wanted != "auto" && wanted != "site" && wanted != "bundled") {
    throw InputError("{} must be auto, site or bundled, not {}", library.variable, quote(wanted));
  }
  std::string why = fmt::format(", as {} says", library.variable);
  if (wanted != "bundled") {
    try {
      return announce(library, open_copy(library, library.site, imports), false, "");
    } catch (const Error& error) {
      if (wanted == "site") {
        throw InputError("{}=site, but the site's {} cannot be used: {}", library.variable,
                         library.name, error.what());
      }
      why = fmt::format(", and not the site's: {}", error.what());
    }
  }
  return announce(library, open_copy(library, {&library.bundled, 1}, imports), true, why);
}

}  // namespace sgang::comm::loader
