#pragma once

#include <deque>
#include <map>

#include "base/clock.h"
#include "comm/core/request.h"

namespace sgang::comm {

// The coordinator's table: decides when a named operation can run, and in what order. It does no
// I/O and reads no clock.
class Matcher {
 public:
  explicit Matcher(int size) : size_(size), joined_(size), shutdowns_(size) {}

  void add(int rank, NamedRequest request, Clock::time_point now);
  // Each rank's matches for the next operations that are ready, at most `most` of them.
  std::map<int, std::vector<Match>> take(size_t most);

  bool waiting() const { return !pending_.empty(); }
  // Whether an operation that is not ready has this rank among its members.
  bool needs(int rank) const;
  // Each text names an operation that has waited for `limit`, and the ranks that it waits for. A
  // join is left out, since to wait is what it is for.
  std::vector<std::string> overdue(Clock::time_point now, Clock::duration limit) const;
  // The same, but an operation is returned only once in each `period`.
  std::vector<std::string> stalls(Clock::time_point now, Clock::duration period);

 private:
  struct Pending {
    std::vector<int> members;
    std::map<int, NamedRequest> requests;
    uint64_t shutdowns = 0;  // of the rank that asked first
    int last = 0;
    Clock::time_point since;
    Clock::time_point reported;

    const NamedRequest& first() const { return requests.begin()->second; }
    bool is_join() const { return first().collective == Collective::join; }
  };
  using Table = std::map<RequestKey, Pending>;

  std::vector<int> missing(const Pending& pending) const;
  std::string describe_wait(const Pending& pending, Clock::time_point now) const;
  // Moves it to the ready ones if nothing more is to be waited for.
  void settle(Table::iterator entry);
  void settle_all();
  static std::string find_error(const Pending& pending);
  static std::map<int, Match> matches_of(const Pending& pending);

  int size_;
  Table pending_;
  std::deque<std::map<int, Match>> ready_;
  std::vector<bool> joined_;
  // A rank may start again after a shutdown, so they are counted: only a rank that is ahead of the
  // one that waits for it is gone for good.
  std::vector<uint64_t> shutdowns_;
  bool exceptions_ = false;  // a rank has joined or shut down, so fewer requests may be enough
};

}  // namespace sgang::comm
