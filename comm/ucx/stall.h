#pragma once

#include "comm/ucx/backend.h"
#include "comm/ucx/links.h"

namespace sgang::comm::ucx {

// Finds out, and reports, which ranks a collective has long been waiting for.
//
// A rank that waits asks all the others how far they are. Those that wait too can answer. Lower
// ranks ask sooner, and one that has been asked does not ask, so there is as a rule one report.
class StallWatch {
 public:
  StallWatch(Links& links, const Generation& generation, int rank, const UcxOptions& options);

  // While waiting in the collective of that number.
  void tick(uint64_t number, Signature signature, Clock::duration waited);
  void hear(const Note& note, uint64_t started);

 private:
  Links& links_;
  const Generation& generation_;
  int rank_;
  Duration patience_;
  std::function<void(const std::string&)> report_;
  uint64_t settled_ = 0;  // the last collective that is someone's to report
  uint64_t asked_ = 0;
  Clock::duration asked_after_{};
  std::vector<uint64_t> started_;  // by rank, as answered
};

}  // namespace sgang::comm::ucx
