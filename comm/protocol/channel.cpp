#include "comm/protocol/channel.h"

#include <sys/socket.h>

#include <array>

#include "base/clock.h"
#include "base/error.h"

namespace sgang::protocol {

Channel::Line Channel::line_of(const Message& message) {
  return std::make_shared<const std::string>(encode(message) + '\n');
}

void Channel::send(Line line) {
  if (!open()) return;
  queued_ += line->size();
  outbox_.push_back(std::move(line));
  flush();
  if (queued_ > 2 * largest_message) close();
}

void Channel::flush() {
  while (open() && !outbox_.empty()) {
    const std::string_view rest = std::string_view(*outbox_.front()).substr(sent_);
    const ssize_t sent =
        ::send(socket_.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
    // If the peer has gone, the socket stays open for what it said before that.
    sent_ += sent < 0 ? rest.size() : static_cast<size_t>(sent);
    if (sent_ < outbox_.front()->size()) continue;
    queued_ -= std::exchange(sent_, 0);
    outbox_.pop_front();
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
        if (lift_limit_) limit_ = largest_message;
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
