#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>

#include "launcher/rank/rescue/holdings.h"

namespace sgang::rank::rescue {

// Where the ranks of a loop agree on a few numbers, with no use of their own collectives. The first
// agent holds them. Any thread may call it.
class Meetings {
 public:
  explicit Meetings(int agents) : agents_(agents) {}

  struct Result {
    std::vector<int64_t> least;
    std::vector<int64_t> most;
  };
  enum class Wait : uint8_t { goes_on, abandoned, too_long };
  // Waits for the values of all the ranks. Throws Error if they cannot come, or `wait` ends.
  Result meet(const Label& who, int agent, const std::string& topic,
              const std::vector<int64_t>& values, const std::function<Wait()>& wait);
  // That rank will come to no more of its loop's.
  void quit(const Label& who);

 private:
  using Loop = std::pair<int, uint64_t>;  // in an attempt
  struct Meeting {
    std::set<int> ranks;
    std::set<int> agents;
    Result result;
    bool complete = false;
  };

  int agents_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<Loop, std::string>, std::shared_ptr<Meeting>> open_;
  std::map<Loop, std::string> broken_;  // and why
};

}  // namespace sgang::rank::rescue
