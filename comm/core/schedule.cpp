#include "comm/core/schedule.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "base/memory.h"

namespace sgang::comm {
namespace {

// Up to these an allreduce is bound by latency, so fewer rounds beat fewer bytes. For two ranks
// every way moves as many, and the others only halve the adding. See docs/collectives.md.
constexpr size_t doubling_limit = size_t{32} << 10;
constexpr size_t pair_limit_on_network = size_t{128} << 10;
// A segment should still be in the core's cache when it is added, and when it is passed on.
constexpr size_t segment_in_memory = size_t{32} << 10;
constexpr size_t segment_on_network = size_t{128} << 10;
// Each rank of an exchange has a queue to every other.
constexpr int most_in_exchange = 16;

int wrap(int index, size_t size) {
  const int count = static_cast<int>(size);
  return (index % count + count) % count;
}

// Some of the ranks, as one of them sees them.
struct Group {
  std::vector<int> ranks;
  int own = 0;
  bool in_memory = false;

  int size() const { return static_cast<int>(ranks.size()); }
  int at(int index) const { return ranks[wrap(index, ranks.size())]; }
};

class Builder {
 public:
  Builder(const Operation& operation, int rank, const Topology& topology)
      : count_(operation.buffer.count),
        width_(size_of(operation.buffer.type)),
        rank_(rank),
        topology_(topology) {}

  Group everyone() const {
    Group group{std::vector<int>(topology_.size()), rank_, topology_.hosts().size() == 1};
    std::iota(group.ranks.begin(), group.ranks.end(), 0);
    return group;
  }

  // In step t a rank passes on part own - 1 - t, and is passed the one before. The first size - 1
  // steps are a reduce-scatter and the next an allgather. Segments take turns, so that one travels
  // while another is added.
  void ring(const Group& group, Share whole, bool scatters, bool gathers) {
    const int size = group.size();
    const size_t segment_bytes = group.in_memory ? segment_in_memory : segment_on_network;
    const size_t segments =
        std::max<size_t>(divide_up(divide_up(whole.count, size) * width_, segment_bytes), 1);
    const auto transfer = [&](int offset, int index, size_t segment) {
      const Share part = share_of(whole.count, size, wrap(index, size));
      const Share piece = share_of(part.count, segments, segment);
      return Transfer{group.at(group.own + offset), whole.first + part.first + piece.first,
                      piece.count};
    };
    const size_t start = rounds_.size();
    const int first_step = scatters ? 0 : size - 1;
    for (size_t base = 0; base < segments; base += rounds_at_once) {
      const size_t together = std::min(rounds_at_once, segments - base);
      for (int step = first_step; step < (gathers ? 2 : 1) * (size - 1); ++step) {
        for (size_t segment = base; segment < base + together; ++segment) {
          rounds_.push_back({.send = transfer(1, group.own - 1 - step, segment),
                             .receive = transfer(-1, group.own - 2 - step, segment),
                             .reduce = step < size - 1,
                             .after = step == first_step ? start : rounds_.size() - together + 1});
        }
      }
    }
  }

  // log2(size) exchanges of the whole buffer. Ranks past the largest power of two hand theirs to a
  // partner first, and get the result back last.
  void doubling(const Group& group) {
    const int core = static_cast<int>(std::bit_floor(group.ranks.size()));
    const int own = group.own;
    if (own >= core) {
      then({.send = all_of(group, own - core)});
      return then({.receive = all_of(group, own - core)});
    }
    const bool has_partner = own + core < group.size();
    if (has_partner) then({.receive = all_of(group, own + core), .reduce = true});
    for (int bit = 1; bit < core; bit *= 2) {
      then({.send = all_of(group, own ^ bit), .receive = all_of(group, own ^ bit), .reduce = true});
    }
    if (has_partner) then({.send = all_of(group, own + core)});
  }

  void broadcast(const Group& group, int root) {
    const int distance = wrap(group.own - root, group.size());
    for (int bit = 1; bit < group.size(); bit *= 2) {
      if (distance < bit && distance + bit < group.size()) {
        then({.send = all_of(group, group.own + bit)});
      } else if (distance >= bit && distance < 2 * bit) {
        then({.receive = all_of(group, group.own - bit)});
      }
    }
  }

  // Only one rank of each host, or one part from each of its ranks, crosses the network.
  void two_level() {
    const Group local{topology_.beside(rank_), topology_.local_rank(rank_), true};
    const bool large = count_ * width_ > doubling_limit;
    const bool split = large && topology_.even();
    Group across{.own = topology_.host_of(rank_)};
    for (const auto& host : topology_.hosts()) across.ranks.push_back(host[split ? local.own : 0]);
    if (split) {
      ring(local, {0, count_}, true, false);
      ring(across, share_of(count_, local.size(), local.own), true, true);
      return ring(local, {0, count_}, false, true);
    }
    for (int bit = 1; bit < local.size() && local.own % bit == 0; bit *= 2) {
      if ((local.own & bit) != 0) {
        then({.send = all_of(local, local.own - bit)});
      } else if (local.own + bit < local.size()) {
        then({.receive = all_of(local, local.own + bit), .reduce = true});
      }
    }
    if (local.own == 0) large ? ring(across, {0, count_}, true, true) : doubling(across);
    broadcast(local, 0);
  }

  Algorithm choose() const {
    const size_t bytes = count_ * width_;
    const size_t hosts = topology_.hosts().size();
    if (topology_.size() == 2) {
      const size_t limit = hosts == 1 ? doubling_limit : pair_limit_on_network;
      return bytes <= limit ? Algorithm::doubling : Algorithm::ring;
    }
    const bool nested = hosts > 1 && std::cmp_less(hosts, topology_.size());
    if (bytes <= doubling_limit) return nested ? Algorithm::two_level : Algorithm::doubling;
    return nested && topology_.even() ? Algorithm::two_level : Algorithm::ring;
  }

  // `greets` if the first round is already the one that every collective must begin with.
  std::vector<Round> finish(bool greets) {
    if (greets || topology_.size() == 1) return std::move(rounds_);
    for (Round& round : rounds_) round.after += round.after > 0 ? 1 : 0;
    const size_t size = topology_.size();
    rounds_.insert(rounds_.begin(),
                   Round{.send = {wrap(rank_ + 1, size)}, .receive = {wrap(rank_ - 1, size)}});
    return std::move(rounds_);
  }

 private:
  Transfer all_of(const Group& group, int index) const { return {group.at(index), 0, count_}; }

  void then(Round round) {
    round.after = rounds_.size();
    rounds_.push_back(round);
  }

  size_t count_;
  size_t width_;
  int rank_;
  const Topology& topology_;
  std::vector<Round> rounds_;
};

}  // namespace

Topology::Topology(const std::vector<uint64_t>& hosts) {
  std::map<uint64_t, int> numbers;
  for (const uint64_t host : hosts) {
    const int number = numbers.try_emplace(host, numbers.size()).first->second;
    hosts_.resize(numbers.size());
    local_rank_.push_back(static_cast<int>(hosts_[number].size()));
    hosts_[number].push_back(size());
    host_of_.push_back(number);
  }
  for (const auto& ranks : hosts_) even_ &= ranks.size() == hosts_.front().size();
}

bool is_exchange(const Operation& operation, const Topology& topology, Algorithm algorithm) {
  const int size = topology.size();
  if (operation.verb != Verb::allreduce || topology.hosts().size() > 1 || size == 1) return false;
  return algorithm == Algorithm::exchange ||
         (algorithm == Algorithm::by_size && size <= most_in_exchange &&
          operation.buffer.bytes() > doubling_limit);
}

std::vector<Round> schedule(const Operation& operation, int rank, const Topology& topology,
                            Algorithm algorithm) {
  const Share whole{0, operation.buffer.count};
  if (operation.verb == Verb::send) return {{.send = {operation.peer, 0, whole.count}}};
  if (operation.verb == Verb::receive) return {{.receive = {operation.peer, 0, whole.count}}};

  Builder builder(operation, rank, topology);
  const Group all = builder.everyone();
  if (operation.verb == Verb::broadcast) {
    builder.broadcast(all, operation.peer);
    return builder.finish(false);
  }
  if (operation.verb == Verb::reduce_scatter || operation.verb == Verb::allgather) {
    builder.ring(all, whole, operation.verb != Verb::allgather, operation.verb == Verb::allgather);
    return builder.finish(true);
  }
  if (algorithm == Algorithm::by_size || algorithm == Algorithm::exchange)
    algorithm = builder.choose();
  if (algorithm == Algorithm::ring) builder.ring(all, whole, true, true);
  if (algorithm == Algorithm::doubling) builder.doubling(all);
  if (algorithm == Algorithm::two_level) builder.two_level();
  return builder.finish(algorithm == Algorithm::ring ||
                        (algorithm == Algorithm::doubling && all.size() == 2));
}

}  // namespace sgang::comm
