#pragma once

#include <string>

#include "base/fd.h"

namespace sgang::protocol {

// On every address of this host, at a free port of that range, or with 0, one that the kernel
// chooses.
Fd listen_anywhere(int first_port = 0, int last_port = 0);
Fd listen_at(const std::string& address, int port);
// Looks no name up. The socket may still be connecting, and is empty if that failed at once.
Fd dial(const std::string& address, int port);

int port_of(int socket);
// This host's end of a connection.
std::string address_of(int socket);
bool is_loopback(const std::string& address);
// The network interface that has this address, or empty.
std::string interface_of(const std::string& address);
// "10.0.0.1:80", "[fd00::1]:80"
std::string with_port(const std::string& address, int port);

}  // namespace sgang::protocol
