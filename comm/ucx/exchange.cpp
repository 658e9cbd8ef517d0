#include "comm/ucx/exchange.h"

#include <algorithm>

#include "base/fault.h"
#include "base/memory.h"

namespace sgang::comm::ucx {
namespace {

constexpr size_t fragment_bytes = SharedMemory::largest_fragment;
// Enough to keep both sides busy, and few enough to stay in the cache.
constexpr size_t most_lent = 4;

}  // namespace

std::span<char> Exchange::Part::fragment(size_t index) const {
  const std::span<char> rest = bytes.subspan(index * fragment_bytes);
  return rest.first(std::min(rest.size(), fragment_bytes));
}

Exchange::Exchange(SharedMemory& memory, int rank, int size)
    : memory_(memory), rank_(rank), parts_(size), arrived_(size) {}

void Exchange::reset(const Operation& operation) {
  operation_ = operation;
  signature_ = signature_of(operation);
  for (size_t rank = 0; rank < parts_.size(); ++rank) {
    const auto [first, count] = share_of(operation.buffer.count, parts_.size(), rank);
    const Buffer part = operation.buffer.part(first, count);
    parts_[rank] = {{static_cast<char*>(part.data), part.bytes()},
                    std::max<size_t>(divide_up(part.bytes(), fragment_bytes), 1)};
  }
}

bool Exchange::lend_and_take_back(int peer) {
  Part& part = parts_[peer];
  bool moved = false;
  if (part.done < part.lent) {
    if (const auto sum = memory_.returned(peer, part.lent - part.done)) {
      fault_point("round.gathering");
      std::copy_n(sum->data(), sum->size(), part.fragment(part.done++).data());
      moved = true;
    }
  }
  if (part.lent < part.fragments && part.lent - part.done < most_lent &&
      memory_.push(peer, Lane::collective, signature_, part.fragment(part.lent))) {
    fault_point("round.posted");
    ++part.lent;
    moved = true;
  }
  return moved;
}

bool Exchange::add_up() {
  Part& part = parts_[rank_];
  if (part.done == part.fragments) return false;
  const int size = static_cast<int>(parts_.size());
  const std::span<char> own = part.fragment(part.done);
  bool all = true;
  // Every peer is looked at, since one that has started something else may send only to some.
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank_) continue;
    const auto fragment = memory_.peek(peer, Lane::collective);
    if (fragment && (fragment->signature != signature_ || fragment->bytes.size() != own.size())) {
      mismatch_ = {peer, fragment->signature};
      return false;
    }
    arrived_[peer] = fragment ? fragment->bytes.data() : nullptr;
    all &= fragment.has_value();
  }
  if (!all) return false;

  fault_point("round.reducing");
  const DataType type = operation_.buffer.type;
  const size_t count = own.size() / size_of(type);
  const int last = (rank_ + 1) % size;
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank_ && peer != last)
      reduce(own.data(), arrived_[peer], count, type, operation_.reduction);
  }
  reduce_both(own.data(), arrived_[last], count, type, operation_.reduction);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank_ && peer != last) std::copy_n(own.data(), own.size(), arrived_[peer]);
  }
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank_) memory_.pop(peer, Lane::collective);
  }
  ++part.done;
  return true;
}

bool Exchange::advance() {
  bool moved = false;
  for (int peer = 0; std::cmp_less(peer, parts_.size()); ++peer) {
    if (peer != rank_) moved |= lend_and_take_back(peer);
  }
  return add_up() || moved;
}

bool Exchange::finished() const {
  return std::ranges::all_of(parts_, [](const Part& part) { return part.done == part.fragments; });
}

std::vector<int> Exchange::awaited() const {
  const Part& own = parts_[rank_];
  std::vector<int> peers;
  // First those that hold up the adding, for which the others wait too.
  for (const bool for_fragment : {true, false}) {
    for (int peer = 0; std::cmp_less(peer, parts_.size()); ++peer) {
      const bool owes = for_fragment
                            ? own.done < own.fragments && !memory_.peek(peer, Lane::collective)
                            : parts_[peer].done < parts_[peer].fragments;
      if (peer != rank_ && owes) peers.push_back(peer);
    }
  }
  return peers;
}

}  // namespace sgang::comm::ucx
