#pragma once

#include "comm/bootstrap/membership.h"
#include "engine/checkpoint/directory.h"
#include "engine/step/state_summary.h"
#include "engine/strategy/strategy.h"

namespace sgang::engine {

// One rank's state, and the way that all of a generation's come to be the same step's: from each
// other where that is possible, and otherwise from the newest checkpoint, or from the start.
class State {
 public:
  // What a member tells the others on joining.
  struct Report : StateSummary {
    Update last_update;
    bool holds = false;  // it has a portion
  };

  State(const Config& config, Strategy& strategy, comm::Membership& membership)
      : config_(config), strategy_(strategy), membership_(membership) {}

  // A collective. Afterwards `own` is what the ranks have agreed on. True if they went back.
  bool reconcile(comm::Communicator& communicator);

  Report own;

 private:
  // The checkpoint that rank 0 asks the others to read.
  struct Offer {
    uint64_t incarnation = 0;
    checkpoint::Id id;
    bool found = false;
    int64_t damaged = 0;
  };

  void exchange_reports();
  Report best() const;
  void send_to(int peer);
  void receive_from(int peer);
  bool carry_on();
  uint64_t claim() const;
  void load_alone();
  void load_together();
  void read(const fs::path& path, const checkpoint::Manifest& manifest,
            checkpoint::Reading reading);
  void start_afresh();
  void announce(const fs::path& path, const checkpoint::Manifest& manifest);

  const Config& config_;
  Strategy& strategy_;
  comm::Membership& membership_;
  comm::Communicator* communicator_ = nullptr;
  std::vector<Report> reports_;
  Offer offer_;
  cuda::Array<float> incoming_{strategy_.portion().compute()};
};

// Throws InputError if a run with this configuration could not continue from its newest checkpoint.
// Without a strategy, the model's tensors are not compared.
void require_resumable(const Config& config, const Strategy* strategy);

}  // namespace sgang::engine
