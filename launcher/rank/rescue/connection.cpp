#include "launcher/rank/rescue/connection.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "comm/protocol/sockets.h"

namespace sgang::rank::rescue {
namespace {

constexpr Duration time_to_connect = 3s;
constexpr size_t block_size = size_t{256} << 10;

bool should_wait(ssize_t result) { return result < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

Connection::Connection(Fd socket, int closing) : socket_(std::move(socket)), closing_(closing) {
  ::fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Connection Connection::to(const protocol::Endpoint& peer, Duration silence, int closing) {
  Connection connection(protocol::dial(peer.address, peer.port), closing);
  const int socket = connection.socket();
  if (socket < 0) throw_errno("cannot reach the agent on {}", peer.node);
  const int one = 1;
  const auto timeout = static_cast<unsigned>(silence.count());
  ::setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &one, sizeof one);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &one, sizeof one);
  ::setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout, sizeof timeout);
  connection.set_deadline(Clock::now() + time_to_connect);
  connection.await(POLLOUT);
  connection.set_deadline(std::nullopt);
  if (connection.has_hung_up()) throw Error("cannot reach the agent on {}", peer.node);
  return connection;
}

bool Connection::has_hung_up() const {
  std::array<pollfd, 2> fds{{{socket(), POLLRDHUP, 0}, {closing_, POLLIN, 0}}};
  return ::poll(fds.data(), fds.size(), 0) > 0;
}

void Connection::read_in_batches() {
  const int least = 64 << 10;
  ::setsockopt(socket(), SOL_SOCKET, SO_RCVLOWAT, &least, sizeof least);
  longest_wait_ms_ = 500;
}

void Connection::await(short event) const {
  std::array<pollfd, 3> fds{{{socket(), event, 0}, {closing_, POLLIN, 0}, {caller_, POLLRDHUP, 0}}};
  if (::poll(fds.data(), fds.size(), deadline_ ? poll_timeout(*deadline_) : longest_wait_ms_) ==
          0 &&
      deadline_)
    throw Error("an agent does not answer");
  if (fds[1].revents != 0 || fds[2].revents != 0) throw Error("the call has been given up");
}

void Connection::send(const Json& message, std::span<const int> files) {
  send_text(dump_json(message) + '\n', files);
}

void Connection::send_text(std::string text, std::span<const int> files) {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control{};
  for (size_t sent = 0; sent < text.size();) {
    iovec rest{&text[sent], text.size() - sent};
    msghdr header{.msg_iov = &rest, .msg_iovlen = 1};
    if (sent == 0 && !files.empty()) {
      header.msg_control = control.data();
      header.msg_controllen = CMSG_SPACE(files.size_bytes());
      cmsghdr* const rights = CMSG_FIRSTHDR(&header);
      *rights = {CMSG_LEN(files.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
      std::memcpy(CMSG_DATA(rights), files.data(), files.size_bytes());
    }
    const ssize_t done = ::sendmsg(socket(), &header, MSG_NOSIGNAL);
    if (should_wait(done)) {
      await(POLLOUT);
    } else if (done < 0) {
      throw_errno("the connection is broken");
    } else {
      sent += static_cast<size_t>(done);
    }
  }
}

void Connection::send_bytes(const Bytes& bytes) {
  for (off_t at = 0; std::cmp_less(at, bytes.size);) {
    const ssize_t done = ::sendfile(socket(), bytes.file.get(), &at, bytes.size - at);
    if (should_wait(done)) {
      await(POLLOUT);
    } else if (done <= 0) {
      throw_errno("the connection is broken");
    }
  }
}

size_t Connection::read_some(char* into, size_t most) {
  // The rest of a batch is there already.
  for (bool waits = longest_wait_ms_ < 0;; waits = true) {
    if (waits) await(POLLIN);
    const ssize_t got = ::recv(socket(), into, most, 0);
    if (got > 0) return static_cast<size_t>(got);
    if (!should_wait(got)) throw Error("the connection is closed");
  }
}

size_t Connection::take(char* into, size_t most) {
  if (unread_.empty()) return read_some(into, most);
  const size_t count = unread_.copy(into, most);
  unread_.erase(0, count);
  return count;
}

Json Connection::receive(size_t longest) {
  std::array<char, 32768> block;
  size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    const size_t searched = unread_.size();
    if (searched > longest) throw Error("a message is too long");
    unread_.append(block.data(), read_some(block.data(), block.size()));
    end = unread_.find('\n', searched);
  }
  Json message = parse_json(std::string_view(unread_).substr(0, end));
  unread_.erase(0, end + 1);
  return message;
}

Json Connection::ask(const Json& request) {
  send(request);
  Json answer = receive();
  if (answer.contains("error")) throw Error("{}", answer["error"].get<std::string>());
  return answer;
}

std::string Connection::receive_text(size_t size) {
  std::string text(size, '\0');
  for (size_t at = 0; at < size;) at += take(&text[at], size - at);
  return text;
}

void Connection::receive_bytes(const Bytes& into) {
  std::string block(block_size, '\0');
  for (uint64_t at = 0; at < into.size;) {
    const size_t got = take(block.data(), std::min<uint64_t>(block.size(), into.size - at));
    if (std::cmp_not_equal(::pwrite(into.file.get(), block.data(), got, static_cast<off_t>(at)),
                           got))
      throw_errno("cannot fill the memory for a copy");
    at += got;
  }
}

}  // namespace sgang::rank::rescue
