#pragma once

#include <vector>

#include "comm/core/communicator.h"

namespace sgang::comm {

// Which ranks share memory.
class Topology {
 public:
  // `hosts` has, for each rank, any number that only the ranks of its host have.
  explicit Topology(const std::vector<uint64_t>& hosts);

  int size() const { return static_cast<int>(host_of_.size()); }
  // The ranks of each host, in order.
  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& beside(int rank) const { return hosts_[host_of_[rank]]; }
  int local_rank(int rank) const { return local_rank_[rank]; }
  bool even() const { return even_; }

 private:
  std::vector<std::vector<int>> hosts_;
  std::vector<int> host_of_;
  std::vector<int> local_rank_;
  bool even_ = true;
};

// For an allreduce.
enum class Algorithm : uint8_t { by_size, doubling, ring, two_level, exchange };

// One message, of elements of an operation's buffer. It may be empty.
struct Transfer {
  int peer = -1;  // -1 for no message
  size_t first = 0;
  size_t count = 0;
};

struct Round {
  Transfer send;
  Transfer receive;
  bool reduce = false;  // what arrives is reduced into the buffer, instead of replacing it
  size_t after = 0;     // it may begin once this many rounds, from the first, have ended
};

// How many rounds it is worth having under way.
inline constexpr size_t rounds_at_once = 4;

// Whether it is an allreduce that is best done with no messages, in the memory of a single host.
bool is_exchange(const Operation& operation, const Topology& topology, Algorithm algorithm);

// One rank's part in any other operation. Messages between two ranks are matched in the order of
// their rounds. Every rank ends an allreduce with the same bits.
//
// A collective's first round always sends to the next rank and receives from the one before. So if
// any two ranks have started different ones, some rank finds out, whatever the rest of them is.
std::vector<Round> schedule(const Operation& operation, int rank, const Topology& topology,
                            Algorithm algorithm = Algorithm::by_size);

}  // namespace sgang::comm
