#include "comm/protocol/agent_socket.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/text.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/variables.h"

namespace sgang::protocol {
namespace {

// An address holds 108 bytes, so it names the directory by a descriptor.
Fd socket_at(const fs::path& path, int flags, int (*attach)(int, const sockaddr*, socklen_t)) {
  const Fd directory(::open(path.parent_path().c_str(), O_PATH | O_CLOEXEC));
  if (!directory) return {};
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format("/proc/self/fd/{}/{}", directory.get(), path.filename().native())
      .copy(address.sun_path, sizeof address.sun_path - 1);
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  if (!socket || attach(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0)
    return {};
  return socket;
}

}  // namespace

Fd listen_at_path(const fs::path& path) {
  Fd socket = socket_at(path, SOCK_NONBLOCK, ::bind);
  return socket && ::listen(socket.get(), SOMAXCONN) == 0 ? std::move(socket) : Fd();
}

Fd connect_to_path(const fs::path& path) { return socket_at(path, 0, ::connect); }

pid_t peer_of(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

bool ask_for_line(int socket) {
  const Channel::Line hello = Channel::line_of(Hello{});
  if (::send(socket, hello->data(), hello->size(), MSG_NOSIGNAL) < 0) return false;
  // A byte at a time, to leave what follows the answer for the socket's next reader.
  for (char byte = 0; byte != '\n';) {
    const ssize_t got = ::recv(socket, &byte, 1, 0);
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
  }
  return true;
}

void report_failure_to_agent(const std::string& reason, bool fails_rank) {
  const auto path = get_env(variables::agent_socket);
  if (!path) return;
  Channel agent(connect_to_path(*path));
  agent.send(Failed{reason, fails_rank});
  agent.drain();
}

}  // namespace sgang::protocol
