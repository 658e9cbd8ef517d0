#pragma once

#include <string>

#include "base/file.h"

namespace sgang::process {

// For a user who has been refused a user namespace, or the right to mount in it: the setting that
// is to blame, and what an admin can do about it.
std::string advice_on_user_namespaces(const fs::path& sysctls = "/proc/sys");

}  // namespace sgang::process
