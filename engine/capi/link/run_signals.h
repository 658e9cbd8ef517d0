#pragma once

#include <vector>

namespace sgang::capi {

// While it lives, SIGUSR1 asks for a checkpoint. A signal that the program handles or ignores is
// left to it.
class RunSignals {
 public:
  // With `stops_on_term`, SIGTERM asks for a stop.
  explicit RunSignals(bool stops_on_term);
  RunSignals(const RunSignals&) = delete;
  RunSignals& operator=(const RunSignals&) = delete;
  ~RunSignals();

 private:
  std::vector<int> taken_;
};

}  // namespace sgang::capi
