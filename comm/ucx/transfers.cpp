#include "comm/ucx/transfers.h"

#include <cstring>

#include "base/fault.h"

namespace sgang::comm::ucx {
namespace {

// What arrives is then added to what is still being sent.
bool in_place(const Round& round) {
  return round.send.peer >= 0 && round.send.count > 0 && round.send.first == round.receive.first;
}

}  // namespace

Transfers::~Transfers() {
  for (Flight& flight : flights_) links_.worker().keep(std::move(flight.scratch));
}

void Transfers::reset(const Operation& operation,
                      std::shared_ptr<const std::vector<Round>> rounds) {
  operation_ = operation;
  signature_ = signature_of(operation);
  lane_ = operation.pairwise() ? Lane::pairwise : Lane::collective;
  width_ = size_of(operation.buffer.type);
  rounds_ = std::move(rounds);
  begun_ = ended_ = 0;
  if (rounds_) return;
  if (!exchange_) exchange_.emplace(links_.memory(), links_.rank(), links_.topology().size());
  exchange_->reset(operation);
}

std::span<char> Transfers::memory_of(const Transfer& transfer) const {
  return {static_cast<char*>(operation_.buffer.data) + transfer.first * width_,
          transfer.count * width_};
}

void Transfers::begin(const Round& round, Flight& flight) {
  fault_point(round.reduce              ? "round.reducing"
              : lane_ == Lane::pairwise ? "round.pairwise"
                                        : "round.gathering");
  flight.in.done = round.receive.peer < 0;
  flight.out.done = round.send.peer < 0;
  flight.in.bytes = flight.out.bytes = 0;
  if (!flight.in.done && links_.place(round.receive.peer) < 0) {
    const std::span<char> into = memory_of(round.receive);
    if (round.reduce) flight.scratch.reserve(divide_up(into.size(), sizeof(float)));
    void* const data = round.reduce ? static_cast<void*>(flight.scratch.data()) : into.data();
    flight.in.request = links_.receive(round.receive.peer, lane_, data, into.size());
  }
  if (!flight.out.done && links_.place(round.send.peer) < 0) {
    const std::span<char> from = memory_of(round.send);
    flight.out.request = links_.send(round.send.peer, lane_, signature_, from.data(), from.size());
  }
}

// One fragment at a time, so that what is sent and what arrives take turns while they are in the
// cache.
bool Transfers::send(const Round& round, Flight& flight) {
  Flow& flow = flight.out;
  const int place = links_.place(round.send.peer);
  if (place < 0) {
    flow.done = flow.request.status() == UCS_OK;
    if (flow.done) fault_point("round.posted");
    return flow.done;
  }
  const std::span<char> rest = memory_of(round.send).subspan(flow.bytes);
  const size_t bytes = std::min(rest.size(), SharedMemory::largest_fragment);
  if (!links_.memory().push(place, lane_, signature_, rest.first(bytes))) return false;
  fault_point("round.posted");
  flow.bytes += bytes;
  flow.done = bytes == rest.size();
  return true;
}

bool Transfers::receive(const Round& round, Flight& flight) {
  Flow& flow = flight.in;
  const int place = links_.place(round.receive.peer);
  if (place < 0) return receive_from_network(round, flight);
  const auto fragment = links_.memory().peek(place, lane_);
  if (!fragment) return false;
  const std::span<char> rest = memory_of(round.receive).subspan(flow.bytes);
  const size_t bytes = fragment->bytes.size();
  if (fragment->signature != signature_ || bytes > rest.size()) {
    mismatch_ = {round.receive.peer, fragment->signature};
    return false;
  }
  if (!flight.out.done && in_place(round) && flow.bytes + bytes > flight.out.bytes) return false;
  if (round.reduce) {
    reduce(rest.data(), fragment->bytes.data(), bytes / width_, operation_.buffer.type,
           operation_.reduction);
  } else if (bytes > 0) {
    std::memcpy(rest.data(), fragment->bytes.data(), bytes);
  }
  links_.memory().pop(place, lane_);
  flow.bytes += bytes;
  flow.done = bytes == rest.size();
  return true;
}

bool Transfers::receive_from_network(const Round& round, Flight& flight) {
  const ucs_status_t status = flight.in.request.status();
  if (status != UCS_OK && status != UCS_ERR_MESSAGE_TRUNCATED) return false;
  const Signature theirs = Links::signature_in(flight.in.request.sender_tag());
  if (theirs != signature_ || status != UCS_OK) {
    mismatch_ = {round.receive.peer, theirs};
    return false;
  }
  if (round.reduce) {
    if (!flight.out.done && in_place(round)) return false;
    reduce(memory_of(round.receive).data(), flight.scratch.data(), round.receive.count,
           operation_.buffer.type, operation_.reduction);
  }
  return flight.in.done = true;
}

bool Transfers::advance() {
  if (!rounds_) return exchange_->advance();
  const std::vector<Round>& rounds = *rounds_;
  bool moved = false;
  for (;
       begun_ < rounds.size() && begun_ - ended_ < rounds_at_once && rounds[begun_].after <= ended_;
       ++begun_) {
    begin(rounds[begun_], flights_[begun_ % rounds_at_once]);
    moved = true;
  }
  // Only the first that is unfinished in each direction, to keep the order.
  bool sending = false;
  bool receiving = false;
  for (size_t i = ended_; i < begun_; ++i) {
    Flight& flight = flights_[i % rounds_at_once];
    if (!flight.out.done && !std::exchange(sending, true)) moved |= send(rounds[i], flight);
    if (!flight.in.done && !std::exchange(receiving, true)) moved |= receive(rounds[i], flight);
    if (i == ended_ && flight.out.done && flight.in.done) ++ended_;
  }
  return moved;
}

std::vector<std::pair<int, const char*>> Transfers::awaited() const {
  std::vector<std::pair<int, const char*>> peers;
  for (const int peer : rounds_ ? std::vector<int>{} : exchange_->awaited())
    peers.emplace_back(peer, nullptr);
  const auto add = [&](const Flow& flow, int peer) {
    if (flow.done) return;
    const ucs_status_t status = links_.place(peer) < 0 ? flow.request.status() : UCS_INPROGRESS;
    // What has arrived needs nothing more from its sender.
    if (status != UCS_OK)
      peers.emplace_back(peer, status == UCS_INPROGRESS ? nullptr : ucs_status_string(status));
  };
  // Only the first round: a later one may wait for it, with its own message there already.
  if (ended_ < begun_) {
    add(flights_[ended_ % rounds_at_once].in, (*rounds_)[ended_].receive.peer);
    add(flights_[ended_ % rounds_at_once].out, (*rounds_)[ended_].send.peer);
  }
  return peers;
}

}  // namespace sgang::comm::ucx
