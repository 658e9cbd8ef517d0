#include "comm/core/schedule.h"

#include <bit>

#include "base/memory.h"

namespace sgang::comm {
namespace {

// Up to here an allreduce is bound by latency, so fewer rounds beat fewer bytes.
constexpr size_t doubling_limit = size_t{32} << 10;
// What is received for reducing should still be in the core's cache when it is added.
constexpr size_t segment_bytes = size_t{512} << 10;

int wrap(int rank, int size) { return (rank % size + size) % size; }

// size - 1 steps, in which each rank passes one part on to the next. It sends `part` first.
void add_ring(std::vector<Round>& rounds, const Buffer& buffer, int rank, int size, int part,
              bool reduce) {
  const size_t part_bytes = divide_up(buffer.count, size) * size_of(buffer.type);
  const size_t segments = reduce ? divide_up(part_bytes, segment_bytes) : 1;
  const auto transfer = [&](int peer, int index, size_t segment) {
    const Share whole = share_of(buffer.count, size, wrap(index, size));
    const Share piece = share_of(whole.count, segments, segment);
    return Transfer{wrap(peer, size), whole.first + piece.first, piece.count};
  };
  for (int step = 0; step < size - 1; ++step) {
    for (size_t segment = 0; segment < segments; ++segment) {
      rounds.push_back({.send = transfer(rank + 1, part - step, segment),
                        .receive = transfer(rank - 1, part - step - 1, segment),
                        .reduce = reduce});
    }
  }
}

// log2(size) exchanges of the whole buffer. Ranks past the largest power of two hand theirs to a
// partner first, and get the result back last.
std::vector<Round> recursive_doubling(size_t count, int rank, int size) {
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  const auto whole = [&](int peer) { return Transfer{peer, 0, count}; };
  if (rank >= core) return {{.send = whole(rank - core)}, {.receive = whole(rank - core)}};

  std::vector<Round> rounds;
  const bool has_partner = rank + core < size;
  if (has_partner) rounds.push_back({.receive = whole(rank + core), .reduce = true});
  for (int bit = 1; bit < core; bit *= 2) {
    rounds.push_back({.send = whole(rank ^ bit), .receive = whole(rank ^ bit), .reduce = true});
  }
  if (has_partner) rounds.push_back({.send = whole(rank + core)});
  return rounds;
}

std::vector<Round> binomial_broadcast(size_t count, int root, int rank, int size) {
  std::vector<Round> rounds;
  const int distance = wrap(rank - root, size);
  for (int bit = 1; bit < size; bit *= 2) {
    if (distance < bit && distance + bit < size) {
      rounds.push_back({.send = {wrap(rank + bit, size), 0, count}});
    } else if (distance >= bit && distance < 2 * bit) {
      rounds.push_back({.receive = {wrap(rank - bit, size), 0, count}});
    }
  }
  return rounds;
}

}  // namespace

std::vector<Round> schedule(const Operation& operation, int rank, int size) {
  const Buffer& buffer = operation.buffer;
  std::vector<Round> rounds;
  switch (operation.verb) {
    case Verb::barrier:
    case Verb::allreduce:
      if (buffer.count * size_of(buffer.type) <= doubling_limit) {
        return recursive_doubling(buffer.count, rank, size);
      }
      add_ring(rounds, buffer, rank, size, rank - 1, true);
      add_ring(rounds, buffer, rank, size, rank, false);
      break;
    case Verb::reduce_scatter:
      add_ring(rounds, buffer, rank, size, rank - 1, true);
      break;
    case Verb::allgather:
      add_ring(rounds, buffer, rank, size, rank, false);
      break;
    case Verb::broadcast:
      return binomial_broadcast(buffer.count, operation.peer, rank, size);
    case Verb::send:
      return {{.send = {operation.peer, 0, buffer.count}}};
    case Verb::receive:
      return {{.receive = {operation.peer, 0, buffer.count}}};
  }
  return rounds;
}

}  // namespace sgang::comm
