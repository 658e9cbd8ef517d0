#include "comm/protocol/channel.h"

#include <sys/socket.h>

#include <array>

#include "base/clock.h"
#include "base/error.h"

namespace sgang::protocol {

void Channel::send(const Message& message) {
  if (!open()) return;
  outbox_ += encode(message) + '\n';
  flush();
  if (outbox_.size() > 2 * largest_message) close();
}

void Channel::flush() {
  while (open() && !outbox_.empty()) {
    const ssize_t sent =
        ::send(socket_.get(), outbox_.data(), outbox_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
    // The peer has gone. The socket stays open for what it said before that.
    outbox_.erase(0, sent < 0 ? outbox_.size() : static_cast<size_t>(sent));
  }
}

std::vector<Message> Channel::pump() {
  flush();
  std::vector<Message> messages;
  std::array<char, 16384> block;  // NOLINT(*-member-init): recv fills it
  // A bounded number of reads, so that a flood cannot starve the caller's other channels.
  for (int reads = 0; reads < 64 && open(); ++reads) {
    const ssize_t got = ::recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (got <= 0) {
      close();
      break;
    }
    for (std::string_view rest(block.data(), static_cast<size_t>(got)); open() && !rest.empty();) {
      const size_t end = std::min(rest.find('\n'), rest.size());
      inbox_ += rest.substr(0, end);
      if (inbox_.size() > limit_) close();
      if (!open() || end == rest.size()) break;
      rest.remove_prefix(end + 1);
      try {
        messages.push_back(decode(std::exchange(inbox_, {})));
      } catch (const Error&) {
        close();
      }
    }
  }
  return messages;
}

void Channel::drain() {
  const auto deadline = Clock::now() + 1s;
  while (open() && !outbox_.empty() && Clock::now() < deadline) {
    pollfd writable{socket_.get(), POLLOUT, 0};
    ::poll(&writable, 1, poll_timeout(deadline));
    flush();
  }
}

pollfd Channel::interest() const {
  return {socket_.get(), static_cast<int16_t>(POLLIN | (outbox_.empty() ? 0 : POLLOUT)), 0};
}

}  // namespace sgang::protocol
