#pragma once

#include "comm/protocol/messages.h"

namespace sgang::protocol {

// What an agent repeats when it calls the supervisor again: all that its program has said which is
// still true, and which a supervisor that has died may have missed.
class Replay {
 public:
  void sent(const Message& message);
  void received(const Message& message);
  // In the order in which they were sent.
  const std::vector<Message>& messages() const { return messages_; }

 private:
  template <typename... Kinds>
  void forget();

  std::vector<Message> messages_;
  std::string address_;  // in the last Ready
};

}  // namespace sgang::protocol
