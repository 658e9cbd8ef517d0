#pragma once

#include <algorithm>

#include "base/clock.h"

namespace sgang::process {

// Time as an event loop lived it. When Slurm suspends a job, all its processes stop together, and
// on waking none should hold the gap against the others.
class Stopwatch {
 public:
  // It begins that far behind the clock.
  explicit Stopwatch(Clock::duration lag = {}) : lived_(last_ - lag) {}

  Clock::time_point now() {
    const auto real = Clock::now();
    lived_ += std::min<Clock::duration>(real - last_, 500ms);
    last_ = real;
    return lived_;
  }

 private:
  Clock::time_point last_ = Clock::now();
  Clock::time_point lived_;
};

}  // namespace sgang::process
