#pragma once

#include <deque>

#include "base/clock.h"

namespace sgang::protocol {

// An agent's right to run its program. The supervisor answers each Beat with one, and the lease
// runs from when the answered Beat was sent. So the supervisor knows when it ends at the latest,
// even if messages are late or pass only one way.
class Lease {
 public:
  explicit Lease(Clock::time_point start) : start_(start) {}

  Clock::time_point start() const { return start_; }

  void connected() { unanswered_.clear(); }
  void beat_sent(Clock::time_point now) { unanswered_.push_back(now); }
  void beat_answered() {
    if (unanswered_.empty()) return;
    start_ = unanswered_.front();
    unanswered_.pop_front();
  }

 private:
  Clock::time_point start_;
  std::deque<Clock::time_point> unanswered_;
};

}  // namespace sgang::protocol
