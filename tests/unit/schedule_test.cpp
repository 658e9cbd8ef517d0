#include "comm/core/schedule.h"

#include "base/memory.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using Values = std::vector<int64_t>;

// Runs every rank's schedule in a random order that its rules allow. Nothing is buffered: a send
// finishes only when it is received, and reads its memory only then.
void simulate(const comm::Operation& operation, const comm::Topology& topology,
              comm::Algorithm algorithm, std::vector<Values>& ranks, Random& random) {
  struct Going : comm::Round {
    std::optional<Values> arrived;
  };
  const int size = topology.size();
  std::vector<std::vector<Going>> rounds(size);
  for (int rank = 0; rank < size; ++rank) {
    for (const comm::Round& round : comm::schedule(operation, rank, topology, algorithm))
      rounds[rank].push_back({round});
    if (size == 1) continue;
    REQUIRE(rounds[rank][0].send.peer == (rank + 1) % size);
    REQUIRE(rounds[rank][0].receive.peer == (rank + size - 1) % size);
  }
  std::vector<size_t> ended(size);
  // The first of a rank's rounds under way that has something left in that direction.
  const auto first = [&](int rank, comm::Transfer comm::Round::* way) -> Going* {
    auto& own = rounds[rank];
    for (size_t i = ended[rank]; i < std::min(own.size(), ended[rank] + comm::rounds_at_once) &&
                                 own[i].after <= ended[rank];
         ++i) {
      if ((own[i].*way).peer >= 0) return &own[i];
    }
    return nullptr;
  };
  const auto step = [&](int rank) {
    const size_t before = ended[rank];
    while (ended[rank] < rounds[rank].size() && rounds[rank][ended[rank]].send.peer < 0 &&
           rounds[rank][ended[rank]].receive.peer < 0)
      ++ended[rank];
    Going* const round = first(rank, &comm::Round::receive);
    if (round == nullptr) return ended[rank] > before;
    comm::Transfer& in = round->receive;
    if (Going* const theirs = first(in.peer, &comm::Round::send); !round->arrived) {
      if (theirs == nullptr || theirs->send.peer != rank) return ended[rank] > before;
      REQUIRE(std::pair(theirs->send.first, theirs->send.count) == std::pair(in.first, in.count));
      round->arrived.emplace(ranks[in.peer].data() + in.first,
                             ranks[in.peer].data() + in.first + in.count);
      theirs->send.peer = -1;
      return true;
    }
    if (round->send.peer >= 0 && round->send.count > 0 && round->send.first == in.first)
      return ended[rank] > before;
    for (size_t i = 0; i < in.count; ++i) {
      int64_t& value = ranks[rank][in.first + i];
      value = (round->reduce ? value : 0) + (*round->arrived)[i];
    }
    in.peer = -1;
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int i = 0; i < 3 * size; ++i) moved |= step(random.between(0, size - 1));
    for (int rank = 0; rank < size && !moved; ++rank) moved = step(rank);
  }
  for (int rank = 0; rank < size; ++rank) REQUIRE(ended[rank] == rounds[rank].size());
}

}  // namespace

TEST_CASE("every collective gives the right values on any number of ranks, without deadlock") {
  using comm::Verb;
  Random random(4);
  for (int trial = 0; trial < 400; ++trial) {
    const int size = trial < 12 ? 4 : random.between(1, 13);
    const size_t count = trial < 12 ? 200'001 : random.pick(std::array{0, 1, 5, 4096, 4097, 5003});
    const Verb verb = std::array{Verb::allreduce, Verb::reduce_scatter, Verb::allgather,
                                 Verb::broadcast}[trial % 4];
    const int root = random.between(0, size - 1);
    const auto algorithm =
        static_cast<comm::Algorithm>(trial < 12 ? 1 + trial / 4 : random.between(0, 3));
    const int spread = random.between(1, 4);
    std::vector<uint64_t> hosts;
    for (int rank = 0; rank < size; ++rank)
      hosts.push_back(trial % 3 == 0 ? random.below(spread) : rank / spread);
    CAPTURE(size, count, verb, root, algorithm, hosts);

    // Each rank has a bit of its own, so a sum shows exactly who is in it.
    const auto value = [](int64_t bits, size_t i) { return bits * static_cast<int64_t>(i + 1); };
    std::vector<Values> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      for (size_t i = 0; i < count; ++i) ranks[rank].push_back(value(1 << rank, i));
    }
    simulate({.verb = verb, .buffer = comm::Buffer::of(std::span(ranks[0])), .peer = root},
             comm::Topology(hosts), algorithm, ranks, random);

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
