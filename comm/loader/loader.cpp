#include "comm/loader/loader.h"

#include <pmix.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "comm/loader/choice.h"

namespace sgang::comm {
namespace {

std::string check_ucx(void* handle) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  reinterpret_cast<void (*)(unsigned*, unsigned*, unsigned*)>(
      loader::find_function(handle, "ucp_get_version"))(&major, &minor, &patch);
  const std::string version = fmt::format("{}.{}.{}", major, minor, patch);
  if (major == 1 && minor < 13) throw Error("is {}, and sgang needs 1.13", version);
  return version;
}

// Any libpmix.so.2 will do. Its text is such as "OpenPMIx 4.2.2 (PMIx Standard: 4.1, ...)".
std::string check_pmix(void* handle) {
  const std::string text = reinterpret_cast<decltype(&PMIx_Get_version)>(
      loader::find_function(handle, "PMIx_Get_version"))();
  const size_t start = std::min(text.find_first_of("0123456789"), text.size());
  return text.substr(start, text.find(' ', start) - start);
}

// Points every import at a function that throws the error in flight. There is one such function
// for each library, which is told by `tag`.
template <char tag>
void fail_on_first_call(std::span<Import> imports, const std::exception& error) {
  static const std::string cause = error.what();
  for (Import& import : imports)
    import.address = reinterpret_cast<void*>(+[] { throw InputError("{}", cause); });
}

// The bundled PMIx has no munge, and complains at length if the server offers it. With `native`,
// the server asks the kernel who its client is.
void choose_native_security() {
  if (std::ranges::count(split(get_env("PMIX_SECURITY_MODE").value_or(""), ','), "native") > 0)
    ::setenv("PMIX_SECURITY_MODE", "native", 1);
}

// The bundled PMIx would look for its plugins and messages where it was built. PMIX_PREFIX in the
// environment would tell it too, but would also mislead a PMIx of the user's program.
void adapt_bundled_init(Import& init, const fs::path& library) {
  static const auto real_init = reinterpret_cast<decltype(&PMIx_Init)>(init.address);
  static std::string prefix = library.parent_path().parent_path();
  init.address = reinterpret_cast<void*>(+[](pmix_proc_t* self, pmix_info_t* given, size_t count) {
    std::vector<pmix_info_t> infos(given, given + count);
    pmix_info_t& info = infos.emplace_back();
    std::memcpy(info.key, PMIX_PREFIX, sizeof PMIX_PREFIX);
    info.value.type = PMIX_STRING;
    info.value.data.string = prefix.data();
    choose_native_security();
    return real_init(self, infos.data(), infos.size());
  });
}

}  // namespace

void load_ucx(std::span<Import> imports) {
  try {
    // Each of UCX's libraries by name. One that only another named would be looked for in the
    // program's run path first, and conda's Python would mix its own release into the site's.
    loader::choose({.name = "UCX",
                    .variable = "SGANG_UCX",
                    .site = {"libucm.so.0", "libucs.so.0", "libuct.so.0", "libucp.so.0"},
                    .bundled = "libucp-sgang.so.0",
                    .check_version = check_ucx},
                   imports);
  } catch (const std::exception& error) {
    fail_on_first_call<'u'>(imports, error);
  }
}

void load_pmix(std::span<Import> imports) {
  try {
    const loader::Choice choice = loader::choose({.name = "PMIx",
                                                  .variable = "SGANG_PMIX",
                                                  .site = {"libpmix.so.2"},
                                                  .bundled = "libpmix-sgang.so.2",
                                                  .check_version = check_pmix},
                                                 imports);
    for (Import& import : imports) {
      if (choice.bundled && std::string_view(import.name) == "PMIx_Init")
        adapt_bundled_init(import, choice.file);
    }
  } catch (const std::exception& error) {
    fail_on_first_call<'p'>(imports, error);
  }
}

}  // namespace sgang::comm
