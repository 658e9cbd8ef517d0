#pragma once

#include <deque>

#include "disk.h"
#include "scenario.h"

namespace sgang::simulation {

// Runs sgang's real commands. They race with everything but each other, which their lock prevents.
class User {
 public:
  explicit User(World& world) : world_(world) {}

  void run(FaultKind command);
  // Once the faults have stopped: resumes the job whenever it is suspended, or completes a cancel
  // that has failed, until it has ended.
  void see_it_through();
  // As `sgang get` last showed it, if that was an end.
  const std::optional<store::Status>& outcome() const { return outcome_; }

 private:
  void run(Access& access, FaultKind command);

  World& world_;
  std::deque<FaultKind> waiting_;
  std::optional<store::Status> outcome_;
};

}  // namespace sgang::simulation
