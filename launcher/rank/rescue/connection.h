#pragma once

#include <deque>
#include <span>

#include "base/clock.h"
#include "comm/protocol/messages.h"
#include "launcher/rank/rescue/memory.h"

namespace sgang::rank::rescue {

// A stream of messages, each a line of JSON that some bytes may follow. Its calls block, and throw
// Error once the other end has gone, or `closing` can be read.
class Connection {
 public:
  Connection(Fd socket, int closing);
  // A node that answers nothing for `silence` counts as gone.
  static Connection to(const protocol::Endpoint& peer, Duration silence, int closing);

  int socket() const { return socket_.get(); }
  bool has_hung_up() const;
  // Waiting also ends when that other connection's far end has gone.
  void depend_on(const Connection& other) { caller_ = other.socket(); }
  void set_deadline(std::optional<Clock::time_point> deadline) { deadline_ = deadline; }
  // What arrives then wakes the reader only now and then, or when the other end closes.
  void read_in_batches();

  void send(const Json& message, std::span<const int> files = {});
  void send_text(std::string text, std::span<const int> files = {});
  void send_bytes(const Bytes& bytes);
  Json receive(size_t longest = size_t{16} << 20);
  // Throws the error that the answer has, if any.
  Json ask(const Json& request);
  std::string receive_text(size_t size);
  void receive_bytes(const Bytes& into);

 private:
  void await(short event) const;
  size_t read_some(char* into, size_t most);
  size_t take(char* into, size_t most);

  Fd socket_;
  int closing_;
  int caller_ = -1;
  int longest_wait_ms_ = -1;
  std::optional<Clock::time_point> deadline_;
  std::string unread_;
};

}  // namespace sgang::rank::rescue
