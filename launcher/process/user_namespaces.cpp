#include "launcher/process/user_namespaces.h"

#include <fmt/core.h>

#include "base/text.h"
#include "launcher/process/process.h"

namespace sgang::process {

std::string advice_on_user_namespaces(const fs::path& sysctls) {
  const auto is = [&](const char* name, std::string_view value) {
    const fs::path path = sysctls / name;
    return ::access(path.c_str(), R_OK) == 0 && trim(read_file(path)) == value;
  };
  if (is("user/max_user_namespaces", "0"))
    return "the sysctl user.max_user_namespaces is 0; an admin can raise it";
  if (is("kernel/unprivileged_userns_clone", "0"))
    return "the sysctl kernel.unprivileged_userns_clone is 0; an admin can set it to 1";
  // Ubuntu's default from 24.04 on. The namespace is created, and gives no rights.
  if (is("kernel/apparmor_restrict_unprivileged_userns", "1")) {
    return fmt::format(
        "AppArmor restricts user namespaces; an admin can give {} a profile that allows `userns`, "
        "or set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0",
        sgang_program().native());
  }
  return "no sysctl forbids user namespaces; in a container, check its seccomp profile and masked "
         "paths";
}

}  // namespace sgang::process
