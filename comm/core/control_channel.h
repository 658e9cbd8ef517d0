#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "comm/core/generation.h"

namespace sgang::comm {

// Messages of any length between rank 0 and each other rank of a generation. It is apart from the
// communicator, whose receives can be neither tested nor taken back. No call blocks but sleep().
// One thread at a time may use it, but any thread may call wake().
class ControlChannel {
 public:
  struct Received {
    int sender = 0;
    std::string bytes;
  };

  virtual ~ControlChannel() = default;

  // Opaque bytes, for the other ranks.
  virtual std::string address() const = 0;
  // Once, with the addresses of every member's channel.
  virtual void connect(const Generation& generation, int rank) = 0;

  // What is sent to a rank that has gone is dropped.
  virtual void send(int peer, std::string_view bytes) = 0;
  // Moves messages along, and is true while some have not left.
  virtual bool sending() = 0;
  virtual std::optional<Received> receive() = 0;
  // Why the peer cannot be reached, or null. Its last messages may still be there to receive.
  virtual const char* trouble(int peer) = 0;

  // Returns when there may be something to do, after wake(), or after `longest`.
  virtual void sleep(Duration longest) = 0;
  virtual void wake() = 0;
};

}  // namespace sgang::comm
