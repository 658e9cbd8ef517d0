#pragma once

#include <optional>

#include "base/outage.h"

namespace sgang::engine {

// The saves that have failed since the last that did not. A run goes on through a few, but work
// that can never be saved is not worth an allocation.
class FailedSaves {
 public:
  void clear() { count_ = 0; }
  // `began` is when that save did.
  void add(Clock::time_point began) {
    if (count_++ == 0) since_ = began;
  }
  int count() const { return count_; }
  bool too_many(Clock::time_point now) const {
    return count_ >= 3 && now - since_ >= longest_outage();
  }

 private:
  int count_ = 0;
  Clock::time_point since_;
};

}  // namespace sgang::engine
