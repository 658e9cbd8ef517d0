#include "comm/protocol/replay.h"

#include <algorithm>

namespace sgang::protocol {

template <typename... Kinds>
void Replay::forget() {
  std::erase_if(messages_, [](const Message& message) {
    return (std::holds_alternative<Kinds>(message) || ...);
  });
}

void Replay::sent(const Message& message) {
  if (std::holds_alternative<Beat>(message) || std::holds_alternative<Warned>(message) ||
      std::holds_alternative<Notice>(message)) {
    return;
  }
  if (std::holds_alternative<LoopBegan>(message)) forget<Stepped, Saved, LoopEnded>();
  if (const auto* const ready = std::get_if<Ready>(&message)) {
    address_ = ready->address;
    forget<Fetch>();
    // A kept loop before this was an earlier stage of the command.
    const auto began = [](const Message& old) { return std::holds_alternative<LoopBegan>(old); };
    if (std::ranges::any_of(messages_, began)) forget<LoopBegan, LoopEnded, Stepped, Saved>();
  }
  if (std::holds_alternative<Died>(message) || std::holds_alternative<Exited>(message))
    forget<Ready, Fetch, Died>();
  // Several threads may each be waiting for an address. Of any other kind only the last counts.
  if (!std::holds_alternative<Fetch>(message))
    std::erase_if(messages_, [&](const Message& old) { return old.index() == message.index(); });
  messages_.push_back(message);
}

void Replay::received(const Message& message) {
  std::visit(Overloaded{
                 [&](const Start&) { messages_.clear(); },
                 [&](const Issue& issue) {
                   // It answers the Ready, so the supervisor has heard all that came before.
                   forget<Ready, Joined, Resumed, Stepped, Evaluated, Saved, Addresses>();
                   // Its peers may yet ask the next supervisor for this.
                   messages_.emplace_back(Addresses{issue.generation, {{issue.rank, address_}}});
                 },
                 [&](const Addresses& answer) {
                   std::erase_if(messages_, [&](const Message& old) {
                     const auto* const fetch = std::get_if<Fetch>(&old);
                     return fetch != nullptr && std::ranges::equal(fetch->ranks, answer.addresses,
                                                                   {}, {}, &Address::rank);
                   });
                 },
                 [&](const Dismiss&) { forget<Ready>(); },
                 [](const auto&) {},
             },
             message);
}

}  // namespace sgang::protocol
