#pragma once

#include <string>

namespace sgang::report {

// The ssh command that brings a port, of a host that this one reaches, to the same port of the
// user's own machine.
std::string tunnel_to(const std::string& host, int port);

}  // namespace sgang::report
