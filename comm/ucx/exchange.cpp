#include "comm/ucx/exchange.h"

#include <algorithm>
#include <cstring>

#include "base/fault.h"
#include "base/memory.h"

namespace sgang::comm::ucx {
namespace {

constexpr size_t fragment_bytes = SharedMemory::largest_loan;
constexpr size_t loans = SharedMemory::loans;

// Takes out a sum and puts in the next fragment, which is no longer. In one pass each line of the
// loan is claimed from the other core once, and that wait overlaps those for our own memory.
SGANG_VECTORIZED void trade(std::span<char> sum, char* loan, std::span<const char> next) {
  constexpr size_t line = 64;
  constexpr size_t ahead = 32 * line;
  char* const out = sum.data();
  const char* const in = next.data();
  size_t at = 0;
  for (; at + ahead < next.size(); at += line) {
    __builtin_prefetch(loan + at + ahead, 1);
    __builtin_prefetch(out + at + ahead, 1);
    __builtin_prefetch(in + at + ahead);
    std::memcpy(out + at, loan + at, line);
    std::memcpy(loan + at, in + at, line);
  }
  std::copy(loan + at, loan + sum.size(), out + at);
  std::copy(in + at, in + next.size(), loan + at);
}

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
  const size_t out = part.lent - part.done;
  const bool more = part.lent < part.fragments;
  // Until the last is lent, a sum is taken back only to make room.
  const bool takes = more ? out == loans : out > 0;
  if (takes ? !memory_.returned(peer, out) : !more || !memory_.can_lend(peer)) return false;

  const size_t which = (takes ? part.done : part.lent) % loans;
  const std::span<char> next = more ? part.fragment(part.lent) : std::span<char>{};
  char* const loan = memory_.loan(peer, which);
  if (takes) {
    fault_point("round.gathering");
    trade(part.fragment(part.done++), loan, next);
  } else {
    std::copy_n(next.data(), next.size(), loan);
  }
  if (more) {
    memory_.lend(peer, signature_, which, next.size());
    fault_point("round.posted");
    ++part.lent;
  }
  return true;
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
