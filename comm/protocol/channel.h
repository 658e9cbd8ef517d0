#pragma once

#include <poll.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "base/fd.h"
#include "comm/protocol/messages.h"

namespace sgang::protocol {

// Messages over a stream socket, one line of JSON each. No call blocks. A peer that sends garbage
// or stops reading closes the channel, and costs bounded memory.
class Channel {
 public:
  static constexpr size_t largest_message = size_t{64} << 20;

  Channel() = default;
  explicit Channel(Fd socket, size_t limit = largest_message)
      : socket_(std::move(socket)), limit_(limit) {}

  bool open() const { return static_cast<bool>(socket_); }
  void close() { socket_.reset(); }
  // The longest message that will be accepted.
  void set_limit(size_t bytes) { limit_ = bytes; }
  // For a peer that may send long messages right behind the one that shows who it is.
  void lift_limit_after_first_message() { lift_limit_ = true; }

  // A message as it travels. Many channels can send the same one with no copy.
  using Line = std::shared_ptr<const std::string>;
  static Line line_of(const Message& message);

  void send(const Message& message) { send(line_of(message)); }
  void send(Line line);
  // Writes what is queued, and returns the messages that have arrived whole.
  std::vector<Message> pump();
  // Waits up to a second for the queue to be written: for the last words before an exit.
  void drain();
  // What to poll for before the next pump().
  pollfd interest() const;

 private:
  void flush();

  Fd socket_;
  size_t limit_ = largest_message;
  bool lift_limit_ = false;
  std::string inbox_;
  std::deque<Line> outbox_;
  size_t sent_ = 0;  // of its first
  size_t queued_ = 0;
};

}  // namespace sgang::protocol
