#include "comm/core/schedule.h"

#include <deque>

#include "base/memory.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using Values = std::vector<int64_t>;

// Runs every rank's schedule with no buffering: a send finishes only when it is received.
void simulate(const comm::Operation& operation, std::vector<Values>& ranks) {
  const int size = static_cast<int>(ranks.size());
  std::vector<std::deque<comm::Round>> rounds;
  for (int rank = 0; rank < size; ++rank) {
    const auto own = comm::schedule(operation, rank, size);
    rounds.emplace_back(own.begin(), own.end());
  }
  std::vector<Values> arrived(size);
  for (bool moved = true; std::exchange(moved, false);) {
    for (int rank = 0; rank < size; ++rank) {
      if (rounds[rank].empty()) continue;
      auto& [send, receive, reduce] = rounds[rank].front();
      if (receive.count > 0 && arrived[rank].empty() && !rounds[receive.peer].empty()) {
        comm::Transfer& theirs = rounds[receive.peer].front().send;
        if (theirs.count > 0 && theirs.peer == rank) {
          REQUIRE(std::pair(theirs.first, theirs.count) == std::pair(receive.first, receive.count));
          const int64_t* const from = &ranks[receive.peer][theirs.first];
          arrived[rank].assign(from, from + std::exchange(theirs.count, 0));
          moved = true;
        }
      }
      if (send.count > 0 || arrived[rank].size() != receive.count) continue;
      for (size_t i = 0; i < receive.count; ++i) {
        int64_t& value = ranks[rank][receive.first + i];
        value = (reduce ? value : 0) + arrived[rank][i];
      }
      arrived[rank].clear();
      rounds[rank].pop_front();
      moved = true;
    }
  }
  for (const auto& left : rounds) REQUIRE(left.empty());
}

}  // namespace

TEST_CASE("every collective gives the right values on any number of ranks, without deadlock") {
  using comm::Verb;
  Random random(4);
  for (int trial = 0; trial < 300; ++trial) {
    const int size = trial < 4 ? 3 : random.between(1, 13);
    const size_t count = trial < 4 ? 400'001 : random.pick(std::array{0, 1, 5, 4096, 4097, 5003});
    const Verb verb = std::array{Verb::allreduce, Verb::reduce_scatter, Verb::allgather,
                                 Verb::broadcast}[trial % 4];
    const int root = random.between(0, size - 1);
    CAPTURE(size, count, verb, root);

    // Each rank has a bit of its own, so a sum shows exactly who is in it.
    const auto value = [](int64_t bits, size_t i) { return bits * static_cast<int64_t>(i + 1); };
    std::vector<Values> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      for (size_t i = 0; i < count; ++i) ranks[rank].push_back(value(1 << rank, i));
    }
    simulate({.verb = verb, .buffer = comm::Buffer::of(std::span(ranks[0])), .peer = root}, ranks);

    size_t wrong = 0;
    for (int rank = 0; rank < size; ++rank) {
      for (int owner = 0; owner < size; ++owner) {
        if (verb == Verb::reduce_scatter && owner != rank) continue;
        const int bits = verb == Verb::allgather   ? 1 << owner
                         : verb == Verb::broadcast ? 1 << root
                                                   : (1 << size) - 1;
        const Share part = share_of(count, size, owner);
        for (size_t i = part.first; i < part.first + part.count; ++i) {
          wrong += ranks[rank][i] != value(bits, i) ? 1 : 0;
        }
      }
    }
    REQUIRE(wrong == 0);
  }
}

}  // namespace sgang::test
