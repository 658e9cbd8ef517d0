#include "launcher/report/tunnel.h"

#include <fmt/core.h>

#include "base/host.h"
#include "base/text.h"
#include "launcher/process/process.h"

namespace sgang::report {

std::string tunnel_to(const std::string& host, int port) {
  const auto user = get_env("USER");
  return fmt::format("ssh -N -L {0}:{1}:{0} {2}{3}", port, host, user ? *user + "@" : "",
                     host_name());
}

}  // namespace sgang::report
