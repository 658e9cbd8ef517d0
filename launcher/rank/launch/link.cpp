#include "launcher/rank/launch/link.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "comm/protocol/proof.h"
#include "comm/protocol/sockets.h"
#include "comm/protocol/variables.h"

namespace sgang::rank {
namespace {

constexpr int greeting_seconds = 10;

void limit_waiting(int socket, int seconds) {
  const timeval limit{.tv_sec = seconds};
  ::setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

bool receive_all(int socket, void* data, size_t size) {
  return size == 0 || std::cmp_equal(::recv(socket, data, size, MSG_WAITALL), size);
}

}  // namespace

std::optional<Link> Link::call(const protocol::Endpoint& task) {
  Fd socket = protocol::dial(task.address, task.port);
  pollfd connected{socket.get(), POLLOUT, 0};
  if (!socket || ::poll(&connected, 1, greeting_seconds * 1000) != 1) return std::nullopt;
  return greet(std::move(socket), "caller", "callee");
}

std::optional<Link> Link::answer(Fd socket) { return greet(std::move(socket), "callee", "caller"); }

std::optional<Link> Link::greet(Fd socket, const std::string& own_side,
                                const std::string& other_side) {
  const auto path = get_env(protocol::variables::secret_file);
  if (!path)
    throw Error("the job's nodes cannot meet without {}", protocol::variables::secret_file);
  const std::string secret = read_file(*path);
  ::fcntl(socket.get(), F_SETFL, 0);
  limit_waiting(socket.get(), greeting_seconds);
  Link link(std::move(socket));
  constexpr size_t short_frame = 64;
  const std::string challenge = random_hex(16);
  link.send(Kind::proof, challenge);
  const auto theirs = link.receive(short_frame);
  if (!theirs) return std::nullopt;
  link.send(Kind::proof, protocol::proof_of(secret, own_side + theirs->bytes + challenge));
  const auto proof = link.receive(short_frame);
  if (!proof ||
      !protocol::equal_in_constant_time(
          proof->bytes, protocol::proof_of(secret, other_side + challenge + theirs->bytes)))
    return std::nullopt;
  limit_waiting(link.descriptor(), 0);
  return link;
}

bool Link::send(Kind kind, std::string_view bytes) const {
  const uint32_t size = htonl(static_cast<uint32_t>(bytes.size()));
  std::string frame(1, static_cast<char>(kind));
  frame.append(reinterpret_cast<const char*>(&size), sizeof size).append(bytes);
  for (std::string_view rest = frame; !rest.empty();) {
    const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0) return false;
    rest.remove_prefix(static_cast<size_t>(sent));
  }
  return true;
}

std::optional<Link::Frame> Link::receive(size_t limit) const {
  Frame frame;
  uint32_t size = 0;
  if (!receive_all(socket_.get(), &frame.kind, 1) ||
      !receive_all(socket_.get(), &size, sizeof size) || ntohl(size) > limit) {
    return std::nullopt;
  }
  frame.bytes.resize(ntohl(size));
  if (!receive_all(socket_.get(), frame.bytes.data(), frame.bytes.size())) return std::nullopt;
  return frame;
}

}  // namespace sgang::rank
