#include "comm/core/negotiation.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::comm {

Negotiation::Negotiation(ControlChannel& channel, const Generation& generation, int rank,
                         StallOptions stalls)
    : channel_(channel),
      generation_(generation),
      rank_(rank),
      stalls_(std::move(stalls)),
      matcher_(static_cast<int>(generation.members.size())) {
  if (!stalls_.report) stalls_.report = log_line;
}

void Negotiation::connect(Communicator& communicator) {
  const std::string own = channel_.address();
  address_sizes_.assign(communicator.size(), 0);
  address_sizes_[rank_] = std::ssize(own);
  communicator.run({Verb::allgather, Buffer::of(std::span(address_sizes_))});
  const int64_t longest = std::ranges::max(address_sizes_);
  addresses_.resize(longest * communicator.size());
  std::ranges::copy(own, addresses_.begin() + longest * rank_);
  communicator.run({Verb::allgather, Buffer::of(std::span(addresses_))});
  for (int rank = 0; rank < communicator.size(); ++rank)
    generation_.members[rank].address.assign(&addresses_[longest * rank], address_sizes_[rank]);
  channel_.connect(generation_, rank_);
  connected_ = true;
}

void Negotiation::request(std::vector<NamedRequest> requests) {
  if (coordinates()) return add(0, std::move(requests));
  channel_.send(0, encode({.requests = std::move(requests)}));
}

void Negotiation::add(int rank, std::vector<NamedRequest> requests) {
  const auto now = Clock::now();
  for (NamedRequest& request : requests) {
    const std::vector<int>& ranks = request.key.ranks;
    serves_others_ |= !ranks.empty() && std::ranges::count(ranks, 0) == 0;
    matcher_.add(rank, std::move(request), now);
  }
}

bool Negotiation::receive() {
  channel_.sending();
  bool any = false;
  while (const auto received = channel_.receive()) {
    NegotiationMessage message = decode_negotiation(received->bytes);
    if (!message.failure.empty() && !failure_) failure_.emplace(std::nullopt, message.failure);
    if (!message.requests.empty()) add(received->sender, std::move(message.requests));
    if (!message.matches.empty()) batches_.push_back(std::move(message.matches));
    any = true;
  }
  return any;
}

void Negotiation::flush(Duration longest) {
  for (const auto deadline = Clock::now() + longest; channel_.sending() && Clock::now() < deadline;)
    channel_.sleep(1ms);
}

std::vector<Match> Negotiation::next() {
  // Few enough for a socket to take at once. The coordinator cannot help them on their way while it
  // runs its own part.
  constexpr size_t most_in_batch = 128;
  receive();
  while (batches_.empty() && !failure_) {
    auto matches = matcher_.take(most_in_batch);
    if (matches.empty()) break;
    for (auto& [rank, own] : matches) {
      if (rank == 0) {
        batches_.push_back(std::move(own));
      } else {
        channel_.send(rank, encode({.matches = std::move(own)}));
      }
    }
    flush(30min);
  }
  if (batches_.empty() && failure_) throw Broken(*failure_);
  if (batches_.empty()) return {};
  std::vector<Match> batch = std::move(batches_.front());
  batches_.pop_front();
  return batch;
}

// A rank is blamed only if there is nothing more to read after it was seen gone.
bool Negotiation::watch(bool expects) {
  for (int peer = 0; std::cmp_less(peer, generation_.members.size()); ++peer) {
    if (coordinates() ? !matcher_.waiting() : !expects || peer > 0) break;
    const char* const trouble = peer != rank_ ? channel_.trouble(peer)
                                : retired_    ? "it has ended"
                                              : nullptr;
    if (trouble == nullptr) continue;
    if (receive()) return false;
    if (coordinates() && !matcher_.needs(peer)) continue;
    const Member& member = generation_.members[peer];
    throw Broken(member.id, fmt::format("lost {} ({})", member.name, trouble));
  }
  check_stalls();
  return true;
}

void Negotiation::check_stalls() {
  constexpr size_t most_reported = 8;
  const auto now = Clock::now();
  if (!matcher_.waiting() || now < next_stall_check_) return;
  next_stall_check_ = now + 100ms;
  if (stalls_.limit > 0s) {
    if (const auto late = matcher_.overdue(now, stalls_.limit); !late.empty())
      throw Broken(std::nullopt, "timed out: " + late[0]);
  }
  if (stalls_.warning == 0s) return;
  const std::vector<std::string> stalled = matcher_.stalls(now, stalls_.warning);
  for (size_t i = 0; i < std::min(stalled.size(), most_reported); ++i)
    stalls_.report("warning: " + stalled[i]);
  if (stalled.size() > most_reported)
    stalls_.report(fmt::format("warning: {} more are waiting", stalled.size() - most_reported));
}

bool Negotiation::has_company() {
  for (int peer = 1; std::cmp_less(peer, generation_.members.size()); ++peer) {
    if (channel_.trouble(peer) == nullptr) return true;
  }
  return false;
}

void Negotiation::fail(const std::string& cause) {
  if (!connected_) return;
  const std::string message = encode({.failure = cause.empty() ? "a rank has failed" : cause});
  for (int peer = 0; std::cmp_less(peer, generation_.members.size()); ++peer) {
    if ((peer == 0) != coordinates() && channel_.trouble(peer) == nullptr)
      channel_.send(peer, message);
  }
  flush(100ms);
}

}  // namespace sgang::comm
