#include "comm/ucx/ports.h"

#include <algorithm>

#include "base/host.h"
#include "base/text.h"
#include "comm/fabric/choice.h"

namespace sgang::comm::ucx {
namespace {

const fabric::Machine& machine() {
  static const fabric::Machine found = fabric::discover("/sys");
  return found;
}

// The variable lists the transports to use, or after "^" those to leave out.
bool may_use_verbs() {
  const std::string list = get_env("UCX_TLS").value_or("all");
  if (list.starts_with('^')) return std::ranges::count(split(list.substr(1), ','), "ib") == 0;
  return std::ranges::any_of(split(list, ','), [](const std::string& name) {
    return name == "all" || name == "ib" || name.starts_with("rc") || name.starts_with("ud") ||
           name.starts_with("dc");
  });
}

std::string describe_ports() {
  const std::vector<std::string> allowed = split(get_env("UCX_NET_DEVICES").value_or("all"), ',');
  std::vector<std::string> names;
  for (const fabric::Port& port : machine().ports) {
    if (port.active && (allowed[0] == "all" || std::ranges::count(allowed, port.name()) > 0))
      names.push_back(port.name());
  }
  if (names.empty() || !may_use_verbs()) return "";
  return fmt::format("port {} of {}", join(names, " or "), node_name());
}

}  // namespace

bool has_rdma() { return !fabric::usable_ports(machine(), "auto").empty() && may_use_verbs(); }

const std::string& own_ports() {
  static const std::string ports = describe_ports();
  return ports;
}

}  // namespace sgang::comm::ucx
