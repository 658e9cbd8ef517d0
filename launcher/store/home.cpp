#include "launcher/store/home.h"

#include "base/error.h"
#include "base/text.h"

namespace sgang::store {
namespace {

std::string (*site_home)() = nullptr;

}  // namespace

void set_site_home(std::string (*look_up)()) { site_home = look_up; }

fs::path home() {
  std::string path = get_env("SGANG_HOME").value_or("");
  if (path.empty() && site_home != nullptr) path = site_home();
  if (!path.empty()) return fs::absolute(path).lexically_normal();
  if (const auto user = get_env("HOME")) return fs::path(*user) / ".sgang";
  throw InputError("neither SGANG_HOME nor HOME is set");
}

}  // namespace sgang::store
