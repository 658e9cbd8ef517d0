#include "comm/protocol/sockets.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>
#include <random>

#include "base/error.h"
#include "base/text.h"

namespace sgang::protocol {
namespace {

constexpr int socket_type = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

// Empty for anything but an Internet address.
std::pair<std::string, int> numeric_name(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
    return {};
  }
  ::getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
                host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  std::string text = host.data();
  if (text.starts_with("::ffff:")) text.erase(0, 7);
  return {text, to_number<int>(port.data()).value_or(0)};
}

std::pair<std::string, int> local_name(int socket) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (::getsockname(socket, generic, &length) != 0) throw_errno("cannot name a socket");
  return numeric_name(generic);
}

auto parse_address(const std::string& address, int port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw Error("{} is not an address to call", quote(address));
  }
  return std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>(found, ::freeaddrinfo);
}

// Empty if the port is taken. Without SO_REUSEADDR that includes one with connections that are
// still closing, which a program that is handed the port could not bind.
Fd listen_unless_taken(int port) {
  Fd socket(::socket(AF_INET6, socket_type, 0));
  const int off = 0;
  const bool both =
      socket && ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off) == 0;
  if (!both) socket.reset(::socket(AF_INET, socket_type, 0));
  const auto any = parse_address(both ? "::" : "0.0.0.0", port);
  if (socket && ::bind(socket.get(), any->ai_addr, any->ai_addrlen) == 0 &&
      ::listen(socket.get(), 4096) == 0) {
    return socket;
  }
  if (errno != EADDRINUSE || port == 0) throw_errno("cannot listen for the ranks");
  return {};
}

}  // namespace

Fd listen_anywhere(int first_port, int last_port) {
  const int count = last_port - first_port + 1;
  // A port that is kept for a program is free until that binds it. Open MPI takes a range
  // from the bottom up, so this goes down, from a random place in the upper half.
  std::random_device random;
  const int start = std::uniform_int_distribution(0, count / 2)(random);
  for (int i = 0; i < count; ++i) {
    if (Fd socket = listen_unless_taken(last_port - (start + i) % count)) return socket;
  }
  throw Error(
      "cannot listen for the ranks: every port of {}-{} is taken; that is Slurm's SrunPortRange "
      "unless the site file has `ports`, so give a wider range there, or `ports: any`",
      first_port, last_port);
}

Fd listen_at(const std::string& address, int port) {
  const auto found = parse_address(address, port);
  Fd socket(::socket(found->ai_family, socket_type, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), 4096) != 0)
    throw_errno("cannot listen for the ranks at {}", with_port(address, port));
  return socket;
}

Fd dial(const std::string& address, int port) {
  const auto found = parse_address(address, port);
  Fd socket(::socket(found->ai_family, socket_type, 0));
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (::connect(socket.get(), found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return {};
  }
  return socket;
}

int port_of(int socket) { return local_name(socket).second; }

std::string address_of(int socket) { return local_name(socket).first; }

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

std::string interface_of(const std::string& address) {
  ifaddrs* first = nullptr;
  if (address.empty() || ::getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (numeric_name(entry->ifa_addr).first == address) return entry->ifa_name;
  }
  return "";
}

std::string with_port(const std::string& address, int port) {
  return address.find(':') == std::string::npos ? fmt::format("{}:{}", address, port)
                                                : fmt::format("[{}]:{}", address, port);
}

}  // namespace sgang::protocol
